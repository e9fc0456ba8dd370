"""One short file a command: wiring only."""
