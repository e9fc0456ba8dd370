"""Judging an answer with math-verify, in a time that no answer can stretch.

math-verify's own limit is an alarm signal. That fails outside the main thread, cancels a worker's alarm, and
can't stop a long call into C. So it is off, and each verdict is reached in a forked child with a CPU limit.
"""

import logging
import os
import re
import resource
import signal
from collections.abc import Sequence
from functools import cache
from typing import Any

from math_verify import parse, verify

_CPU_SECONDS, _CLOCK_SECONDS = 2, 60
_RIGHT, _WRONG = 0, 1
_PLAIN_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_UNIT = re.compile(r"(?<=\d)(\s+[a-zA-Z]+)*\.?\Z")
_ARITHMETIC = re.compile(r"[\d)}]\s*([-+*x^\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\(times|cdot|div))")
_NO_LIMIT: Any = None

for module in ("parser", "grader"):  # each warns that it has no limit
    logging.getLogger(f"math_verify.{module}").setLevel(logging.ERROR)


def is_equal(answer: str, accepted: Sequence[str]) -> bool:
    """An answer that takes too long to work out, such as a tower of powers, is wrong."""
    _warm_up()
    if (child := os.fork()) == 0:
        verdict = _WRONG
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_CLOCK_SECONDS)
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
            verdict = _RIGHT if any(_equals(answer, each) for each in accepted) else _WRONG
        finally:
            os._exit(verdict)
    ending = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ending == -signal.SIGALRM:
        raise TimeoutError(f"the judge got no CPU time in {_CLOCK_SECONDS} s")
    return ending == _RIGHT


def _equals(answer: str, accepted: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(accepted):
        answer = _UNIT.sub("", answer)
        # math-verify would work out the sum, and so be a calculator for an agent that has none.
        if _ARITHMETIC.search(answer.rpartition("=")[2]):
            return False
    return verify(_parsed(accepted), _parsed(answer), timeout_seconds=_NO_LIMIT)


def _parsed(text: str) -> list[Any]:
    # As a formula: from prose, math-verify would take 19 out of "18 or 19", and 2 out of "2\sqrt{2}".
    return parse(f"${text.replace('**', '^')}$", parsing_timeout=_NO_LIMIT)


@cache
def _warm_up() -> None:
    """The parser's tables and SymPy's late imports, which each child would otherwise load again."""
    _equals("1.5", r"\frac{1}{2}")
    _equals("x + 1", "2")
