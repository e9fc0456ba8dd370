"""The errors of this folder, which imports nothing of ours."""


class CallError(ValueError):
    """A fault in a file of requests or tools. It names the cause and the fix, and commands print it plainly."""


class UnreadableCall(ValueError):
    """A model's text holds no call. That is the model's failure, not the user's."""
