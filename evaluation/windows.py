"""The stretches of an episode in which a score is judged."""

from math import inf
from typing import Literal

Window = Literal["all", "early", "first"]

# A step is inside a window if its number, from 0, is below this.
WINDOWS: dict[Window, float] = {"all": inf, "early": 3, "first": 1}
