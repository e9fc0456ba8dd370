"""Running and training an agent."""
