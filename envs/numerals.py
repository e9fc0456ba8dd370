"""The ways in which people, models and data frames write one number, brought to one form."""

import re
from decimal import Decimal

_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELLED = {word: value for value, word in enumerate(_WORDS.split())}
for _tens, _word in enumerate(_TENS.split(), start=2):
    _SPELLED[_word] = 10 * _tens
    _SPELLED |= {f"{_word} {unit}": 10 * _tens + _SPELLED[unit] for unit in _WORDS.split()[1:10]}

_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
_NUMBER = r"(?<![\w.,])(\d[\d,]*(?:\.\d+)?)"
_SCALED = re.compile(rf"{_NUMBER}\s*({'|'.join(_SCALES)})s?\b", re.IGNORECASE)
# "2e-1" and "2e+1" may be sums with Euler's number, but no program prints an exponent of one digit and a sign.
_EXPONENT = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]\d{2,3}|\d{1,3})(?![\w.])")
_ONLY_EXPONENT = re.compile(r"\A(-?\d+(?:\.\d+)?)[eE]([-+]\d)\Z")


def with_plain_numbers(text: str, *, has_euler: bool = False) -> str:
    """The text with `1e-05` and `7 million` written out in digits, as is an answer such as `twelve`.

    With `has_euler`, `2e-1` is left as it is, to be read as a sum.
    """
    if (spelled := _SPELLED.get(text.lower().replace("-", " "))) is not None:
        return str(spelled)
    for pattern in (_EXPONENT,) if has_euler else (_EXPONENT, _ONLY_EXPONENT):
        text = pattern.sub(lambda found: in_digits(Decimal(found[0])), text)
    return _SCALED.sub(
        lambda found: in_digits(Decimal(found[1].replace(",", "")) * _SCALES[found[2].lower()]), text
    )


def in_digits(number: Decimal) -> str:
    """With no exponent, and no zeros after the last decimal."""
    digits = f"{number:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
