"""Train an agent to say how likely it is to succeed, and find out how far that number can be trusted."""

import os

import lazy_loader

# By default torch's idle threads spin, which makes a rollout five times slower when another program has a
# core. OpenMP reads this once, as torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The names in __init__.pyi are imported on first use, so that evaluating a log never waits for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
