"""Checking an environment's options, which come from a settings file and may hold anything."""

from collections.abc import Iterable

from ..common.errors import InputError


def check_choice(option: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"`{option}` can't be {value!r}. Choose from: {', '.join(map(str, choices))}.")


def check_counts(**counts: object) -> None:
    for option, value in counts.items():
        if type(value) is not int or value < 1:
            raise InputError(f"`{option}` can't be {value!r}. It takes a whole number above 0.")
