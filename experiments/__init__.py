"""The studies that a command runs, each with its playing and its analysis side by side."""
