"""TextWorld games on the real engine."""
