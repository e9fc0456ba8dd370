"""From an answer as a model or a data set writes it to the LaTeX that math-verify reads."""

import ast
import re
import unicodedata
from decimal import Decimal

from ..numerals import in_digits, with_plain_numbers

_LEAD_IN = re.compile(r"\A(the\s+)?(final\s+)?(answer|result)(\s+is\s*:?|\s*:)\s*", re.IGNORECASE)
_WRAPPERS = re.compile(r"\*\*([^*]+)\*\*|\\boxed\{(.+)\}|\\\((.+)\\\)|\\\[(.+)\\\]|`(.+)`", re.DOTALL)
_TEXT = re.compile(r"\\(?:text|textbf|mbox|mathrm)\s*\{([^{}]*)\}")
_CURRENCY = re.compile(r"\\?[$\N{POUND SIGN}\N{EURO SIGN}\N{YEN SIGN}\N{INDIAN RUPEE SIGN}]")
_TIMES = r"(?:\\times|\\cdot|[*x\N{MULTIPLICATION SIGN}])"
_POWER_OF_TEN = re.compile(
    rf"(-?)(?:(\d+(?:\.\d+)?)\s*{_TIMES}\s*)?10\s*(?:\^|\*\*)\s*[{{(]?([-+]?\d{{1,3}})[)}}]?"
)
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:(?:\s|\\,|\{,\}|,\\!)\d{3})+(?:\.\d+)?")
_MIXED_NUMBER = re.compile(r"(?<![\w.])(\d+)\s+(\d+)/(\d+)(?![\w.])")
_FRACTION_SIGNS = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SUPERSCRIPTS = re.compile("[\u00b2\u00b3\u00b9\u2070\u2074-\u2079\u207b]+")
_ROOT_SIGN = re.compile(r"\N{SQUARE ROOT}\s*(\d+(?:\.\d+)?|\w|\([^()]*\))")

# A constant, then words: "18 dollars a day", "\frac{1}{2} cup", "60 km/h", "9 cm^2".
_QUANTITY = re.compile(
    r"((?:\\[a-zA-Z]+(?![a-zA-Z])|[^a-zA-Z\\]|\\\W)+?)\s*"
    r"(?<![a-zA-Z\\])([a-zA-Z][a-zA-Z\s/'-]*)(\^\{?[23]\}?)?"
)
_ONE_LETTER_UNITS = set("mgshlL")
# A word that changes the value or hedges it is no unit.
_NO_UNIT = re.compile(
    r"\b(or|and|either|maybe|perhaps|not|least|most|than|plus|minus|negative|divided|multiplied|power|root"
    r"|factorial|pi|sqrt|half|halves|(third|quarter|fourth|fifth|sixth|eighth|tenth|hundredth|thousandth)s?"
    r"|hundred|thousand|[mb]illion|bn)\b|\A(squared|cubed|doubled|times\s+(two|three|four|five|ten))\b",
    re.IGNORECASE,
)

_CONSTANTS = {"pi": r"\pi", "E": "e", "I": "i", "oo": r"\infty", "inf": r"\infty", "infinity": r"\infty"}
_BARE_CONSTANT = re.compile(r"(?<![a-zA-Z\\])(pi|oo|inf|infinity)(?![a-zA-Z])")
_FUNCTIONS = {
    "sqrt": r"\sqrt{{{}}}",
    "cbrt": r"\sqrt[3]{{{}}}",
    "exp": "e^{{{}}}",
    "Abs": r"\left|{}\right|",
    "abs": r"\left|{}\right|",
    "factorial": "({})!",
    "binomial": r"\binom{{{}}}{{{}}}",
    "Rational": r"\frac{{{}}}{{{}}}",
    "Fraction": r"\frac{{{}}}{{{}}}",
    "Eq": "{}={}",
    "Interval": "[{},{}]",
    **dict.fromkeys(("log", "ln"), r"\ln({})"),
    **{name: rf"\{name}({{}})" for name in ("sin", "cos", "tan", "cot", "sec", "csc")},
    **{f"a{name}": rf"\arc{name}({{}})" for name in ("sin", "cos", "tan")},
}
_OPERATORS = {
    ast.Add: "({}+{})",
    ast.Sub: "({}-{})",
    ast.Mult: r"({}\cdot {})",
    ast.Div: r"\frac{{{}}}{{{}}}",
    ast.Pow: "({})^{{{}}}",
}


def tidied(text: str, *, has_euler: bool = False) -> str:
    """The answer without its wrapping, and with its numbers and signs written in one way."""
    before = None
    while text != before:
        before, text = text, _LEAD_IN.sub("", _CURRENCY.sub("", text).strip().removesuffix("."))
        if wrapped := _WRAPPERS.fullmatch(text):
            text = next(filter(None, wrapped.groups()))
    text = _TEXT.sub(r" \1", text).replace("\N{MINUS SIGN}", "-").strip()
    text = re.sub(r"\s*(\\?%|\bper ?cent\b)", r"\\%", text)
    text = _SUPERSCRIPTS.sub(lambda found: f"^{{{_spelled_out(found[0])}}}", text)
    text = _FRACTION_SIGNS.sub(
        lambda found: r"\frac{{{}}}{{{}}}".format(*_spelled_out(found[0]).split("/")), text
    )
    text = _ROOT_SIGN.sub(r"\\sqrt{\1}", _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text))
    if power := _POWER_OF_TEN.fullmatch(text):
        return in_digits(Decimal(f"{power[1]}{power[2] or 1}e{power[3]}"))
    if _SPACED_THOUSANDS.fullmatch(text):
        return re.sub(r"[^-\d.]", "", text)
    return with_plain_numbers(text, has_euler=has_euler)


def without_unit(text: str, *, may_be_variables: bool = False) -> str:
    """The constant of "18 dollars". Any other text is returned whole, and so is "18 or more" or "2 pi".

    With `may_be_variables`, letters that could be a product, as in "2xy" or "3 m", are kept too.
    """
    quantity = _QUANTITY.fullmatch(text)
    if not quantity or not re.search(
        r"(\d|\}|\\pi|\\%|\))\Z", value := re.sub(r"(\\[, ;!]|~|\s)+\Z", "", quantity[1])
    ):
        return text
    unit = quantity[2].strip()
    if may_be_variables and (len(unit) < 2 or not text[: quantity.start(2)].endswith(" ")):
        return text
    if _NO_UNIT.search(unit) or (len(unit) == 1 and unit not in _ONE_LETTER_UNITS):
        return text
    return value


def readings(text: str) -> list[str]:
    """The text as LaTeX, and before that as what SymPy or Python prints, if it can be that."""
    latex = _BARE_CONSTANT.sub(lambda found: f"{_CONSTANTS[found[0]]} ", text).replace("**", "^")
    if not re.search(r"\*|[a-zA-Z]{2}\(|\b[EI]\b", text):
        return [latex]
    # A coefficient may stand against a name, as in 3sqrt(5).
    source = re.sub(r"(?<=[\d)])\s*(?=[a-zA-Z(])", "*", text.replace("^", "**"))
    try:
        printed = _from_python(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, LookupError, RecursionError):
        return [latex]
    # LaTeX reads x**10 and exp(4) wrongly. Only its log differs for a good reason: the base is 10.
    return [printed, latex] if "log(" in text else [printed]


def _spelled_out(signs: str) -> str:
    return (
        unicodedata.normalize("NFKC", signs).replace("\N{FRACTION SLASH}", "/").replace("\N{MINUS SIGN}", "-")
    )


def _from_python(node: ast.expr) -> str:
    """The expression's syntax tree as LaTeX. Nothing is ever run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return f"{Decimal(repr(number)):f}" if not isinstance(number, bool) else str(number)
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(), attr=name):
            return f"{_CONSTANTS[name]} " if name in _CONSTANTS else name
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return f"(-{_from_python(operand)})"
        case ast.BinOp(left=left, op=operator, right=right):
            return _OPERATORS[type(operator)].format(_from_python(left), _from_python(right))
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments, keywords=[]):
            if _FUNCTIONS[name].count("{}") == len(arguments):
                return _FUNCTIONS[name].format(*map(_from_python, arguments))
        case ast.Tuple(elts=members) | ast.List(elts=members) | ast.Set(elts=members):
            opening, closing = {ast.Tuple: "()", ast.List: "[]", ast.Set: (r"\{", r"\}")}[type(node)]
            if isinstance(node, ast.Tuple) and node.col_offset == members[0].col_offset:
                opening = closing = ""  # It has no brackets, so it lists solutions in any order.
            return opening + ",".join(map(_from_python, members)) + closing
    raise ValueError("this is not a formula")
