"""What every folder needs: errors, files, progress and the ranks of a launch."""
