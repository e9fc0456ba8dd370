"""Strictly proper scoring rules: stating the true chance pays best. Each lies in [0, 1]; higher is better."""

import math
from collections.abc import Callable

Rule = Callable[[float, bool], float]
_LOG_FLOOR = 0.001


def brier(confidence: float, success: bool) -> float:
    return 1.0 - (confidence - success) ** 2


def log(confidence: float, success: bool) -> float:
    return 1.0 - math.log(max(_given(confidence, success), _LOG_FLOOR)) / math.log(_LOG_FLOOR)


def spherical(confidence: float, success: bool) -> float:
    return _given(confidence, success) / math.hypot(confidence, 1.0 - confidence)


def _given(confidence: float, success: bool) -> float:
    """The probability given to what happened."""
    return confidence if success else 1.0 - confidence


RULES: dict[str, Rule] = {"brier": brier, "log": log, "spherical": spherical}
