"""Playing episodes, in an environment or in the user's own loop."""
