"""Settings, presets, and the folders of runs and agents."""
