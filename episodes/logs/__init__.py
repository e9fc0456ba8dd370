"""Logs of any origin (episode files, tables and chat messages) as one checked table of steps."""
