"""Train an agent to say how likely it is to succeed, and find out how far that number can be trusted."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so that evaluating a log never waits for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
