"""One agent's confidence with no tool, with search and with code."""
