"""The records (step, episode, group), the reply format, and their files."""
