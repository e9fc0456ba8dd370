"""Ready-made settings, one TOML file each."""
