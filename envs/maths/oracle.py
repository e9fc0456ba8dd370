"""A program from a worked solution's calculator notes, which GSM8K writes as <<9*2=18>>."""

import re
from string import ascii_lowercase

_NOTE = re.compile(r"<<([-+*/(). \d]+)=([-.\d]+)>>")
_NUMBER = re.compile(r"[\d.]+")


def program_for(working: str, answer: str) -> str | None:
    """None unless the last note reaches the answer. Results go by name, so that the program holds no guess."""
    notes = _NOTE.findall(working)
    if not 0 < len(notes) <= len(ascii_lowercase) or _plain(notes[-1][1]) != _plain(answer):
        return None
    names: dict[str, str] = {}
    formulas = []
    for name, (formula, result) in zip(ascii_lowercase, notes, strict=False):
        formulas.append(_NUMBER.sub(lambda number: names.get(_plain(number[0]), number[0]), formula))
        names[_plain(result)] = name
    steps = [f"{name}={formula}" for name, formula in zip(ascii_lowercase, formulas[:-1], strict=False)]
    return "\n".join([*steps, f"print({formulas[-1]})"])


def _plain(number: str) -> str:
    return re.sub(r",|\.0*$", "", number)
