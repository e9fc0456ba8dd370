"""ALFWorld: household tasks, played as text."""
