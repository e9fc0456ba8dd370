"""Grading an answer with math-verify, in a time that no answer can stretch.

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
from itertools import product
from typing import Any
from zlib import crc32

import sympy
from math_verify import parse, verify

from .notation import readings, tidied, without_unit

_CPU_SECONDS, _CLOCK_SECONDS = 2, 60
_RIGHT, _WRONG = 0, 1
_PLAIN_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_WORDS = re.compile(r"[a-zA-Z]{2,}(\s+[a-zA-Z]+)*")
_CLOSING_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}\s*\Z")
_TIME_OF_DAY = re.compile(r"\d{1,2}:[0-5]\d")
_ARITHMETIC = re.compile(r"[\d)}]\s*([-+*x^\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\(times|cdot|div))")
_PERCENT = r"\%"
_DIGITS = 120  # Exact values are compared to nearly this many.
_EXACT, _FLOAT_NOISE, _ROUNDED = 1e-100, 2e-15, 1e-4  # Relative tolerances.
_NO_LIMIT: Any = None

for module in ("parser", "grader"):  # Each warns that it has no limit.
    logging.getLogger(f"math_verify.{module}").setLevel(logging.ERROR)


def is_equal(answer: str, accepted: Sequence[str]) -> bool:
    """Whether the answer has the value of one of those accepted.

    An answer that takes too long to work out, such as a tower of powers, is wrong.
    """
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
        raise TimeoutError(f"the grader got no CPU time in {_CLOCK_SECONDS} s")
    return ending == _RIGHT


def _equals(answer: str, accepted: str) -> bool:
    accepted = without_unit(tidied(accepted), may_be_variables=True)
    letters = set(re.sub(r"\\[a-zA-Z]+|[^a-zA-Z]", "", accepted))
    answer = tidied(answer, has_euler="e" in letters)
    if answer.casefold().split() == accepted.casefold().split():
        return True
    if not letters:
        answer = without_unit(answer)
        if _CLOSING_WORD.search(readings(answer)[0]):  # math-verify would drop the hedge in "18 or more".
            return False
    if _TIME_OF_DAY.fullmatch(accepted):  # As a ratio, 3:30 would equal 1:10.
        return answer.lstrip("0") == accepted.lstrip("0")
    if all(_WORDS.fullmatch(text) and len(text) > 3 for text in (answer, accepted)):
        return False  # As products of letters, "east" would equal "seat".
    # math-verify would work out the sum, and so be a calculator for an agent that has none.
    if _PLAIN_NUMBER.fullmatch(accepted) and _ARITHMETIC.search(answer.rpartition("=")[2]):
        return False
    pairs = [(accepted, answer)]
    if (_PERCENT in accepted) != (_PERCENT in answer):  # The question may have asked for "what percent".
        pairs.append((accepted.replace(_PERCENT, ""), answer.replace(_PERCENT, "")))
    return any(
        _same_formula(_parsed(gold), _parsed(given))
        for expected, written in pairs
        for gold, given in product(readings(expected), readings(written))
    )


def _parsed(text: str) -> list[Any]:
    # As a formula: from prose, math-verify would take 19 out of "18 or 19", and 2 out of "2\sqrt{2}".
    return [_with_imaginary_unit(each) for each in parse(f"${text}$", parsing_timeout=_NO_LIMIT)]


def _with_imaginary_unit(formula: Any) -> Any:
    """math-verify takes i for a variable, whose kind depends on the spaces around it."""
    if not isinstance(formula, sympy.Expr | sympy.FiniteSet):
        return formula
    return formula.xreplace({each: sympy.I for each in formula.free_symbols if str(each) == "i"})


def _same_formula(gold: list[Any], given: list[Any]) -> bool:
    """math-verify's verdict, checked against the values.

    It rounds to six decimals, so that all small numbers are equal, and it lets one member pass for a set.
    """
    if not gold or not given:
        return False
    left, right = gold[0], given[0]
    if _is_constant(left) and _is_constant(right) and _close(left, right, _FLOAT_NOISE):
        return True
    if not verify(gold, given, timeout_seconds=_NO_LIMIT):
        return False
    if isinstance(left, sympy.Eq) and isinstance(right, sympy.Eq) and left.lhs != right.lhs:
        return True  # An equation may be rearranged, so its sides say nothing.
    expected, written = _values(left), _values(right)
    if expected is None or written is None:
        return True
    return all(
        any(_close(value, other, _ROUNDED) for other in others)
        for values, others in ((expected, written), (written, expected))
        for value in values
    )


def _is_constant(formula: Any) -> bool:
    return isinstance(formula, sympy.Expr) and not formula.is_Matrix and not formula.free_symbols


def _values(formula: Any) -> list[Any] | None:
    """The numbers that a formula stands for, with each variable at a fixed point. None if it has none."""
    if isinstance(formula, sympy.Eq):
        return _values(formula.rhs)
    if isinstance(formula, sympy.Interval):
        return [formula.start, formula.end]
    if isinstance(formula, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        members = [_values(member) for member in formula]
        return None if None in members else [value for values in members for value in values or ()]
    if not isinstance(formula, sympy.Expr) or formula.is_Symbol or formula.is_Matrix:
        return None
    point = {each: sympy.Rational(crc32(str(each).encode()), 2**31) for each in formula.free_symbols}
    value = formula.xreplace(point)
    return [value] if value.doit().is_number else None


def _close(first: Any, second: Any, tolerance_for_decimals: float) -> bool:
    has_decimals = first.has(sympy.Float) or second.has(sympy.Float)
    first, second = first.doit(), second.doit()
    if first == second:
        return True
    if not (first.is_finite and second.is_finite) or (first.is_Rational and second.is_Rational):
        return False
    if first.is_zero or second.is_zero:
        return bool((first - second).equals(0))
    first, second = first.evalf(_DIGITS), second.evalf(_DIGITS)
    return bool(abs(first - second) <= abs(first) * (tolerance_for_decimals if has_decimals else _EXACT))


@cache
def _warm_up() -> None:
    """Load the parser's tables and SymPy's late imports, which each child would otherwise load again."""
    _equals("1.5", r"\frac{1}{2}")
    _equals("x + 1", "2")
