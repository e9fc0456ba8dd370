"""The true chance at a step, found by forking episodes."""
