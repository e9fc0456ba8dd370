"""The error for an environment that the user has set up wrongly."""


class EnvError(ValueError):
    """Names the place, the cause and the fix. Commands print it without a traceback."""
