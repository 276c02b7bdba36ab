"""Find the number that a text gives as its result. Patterns only locate it: `fractions` gives it its value."""

import re
import unicodedata
from fractions import Fraction

# Longer numbers are no results, and `Fraction` takes quadratic time over them.
MAX_DIGITS = 300

# Other spellings, of typography and LaTeX, and the plain ones that stand for them.
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\N{MINUS SIGN}|(?<!\d)\N{EN DASH}(?=\d)", "-"),
        (r"\N{FRACTION SLASH}", "/"),
        (r"\{,\}", ","),
        (r"\\?[$€£¥₹]|\\!|\\left|\\right|\*\*(?!\d)|(?<![\d)])\*\*", ""),
        (r"\\[,;: ]|[~\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]", " "),
        (r"(?<=[a-zA-Z}])\^(\d|\{-?\d\})|\^\\circ|\^\{\\circ\}", ""),  # Units: m^2, 90^\circ.
        (r"(?<=\d) ?(\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}]) ?10\^(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\2\3"),
        (r"\\[dtc]?frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)(?=\\[dtc]?frac)", " "),
        (r"\\[dtc]?frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?(-?[\d.,]+) ?\}", r"\1/\2"),
    )
]
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?![\d/])|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)}}])-)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
)
# A number next to one of these is a piece of something else: 3,5, 1.2.3, 3:30, #DIV/0!, 2^{10}, \sqrt{2}, 2\pi.
_JOINED_BEFORE = re.compile(r"(\d[,.:]|[/^√]|\*\*|(\^|\\sqrt|frac|\}) ?\{)\Z")
_JOINED_AFTER = re.compile(r"[,.:/]\d|\^|\*\*| ?(\\sqrt|\\pi|[√π])")
# GSM8K's mark. A Markdown heading, such as `#### Step 2` or `#### 2. Add`, is none.
_RESULT_MARK = re.compile(r"####(?i:[ \t]*(?:the |final )*(?:answer|result)(?: is)?:? *|\s*)(?=-?\.?\d)(?!\d+[.)] +\w)")
_BOX = "\\boxed{"


def final_number(text: str) -> Fraction | None:
    """Return the number in the last `\\boxed{}` or after the last `####`, or else the last number in the text."""
    text = _plain(text)
    marks = [match.end() for match in _RESULT_MARK.finditer(text)]
    box = text.rfind(_BOX)
    if marks and marks[-1] > box:
        return _value(_NUMBER.search(text, marks[-1]))
    if box >= 0:
        # After an equals sign comes the value. Several numbers there are an expression or a list.
        numbers = list(_NUMBER.finditer(_braced(text[box + len(_BOX) :]).rpartition("=")[2]))
        return _value(numbers[0]) if len(numbers) == 1 else None
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def answer_value(answer: object) -> Fraction | None:
    """Return the value of a dataset's answer, which is a number or a worked solution, or None if it is not clear."""
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, list | dict):
        return None
    text = str(answer)
    if text.isdecimal() and len(text) <= MAX_DIGITS:  # Most are, and every row's is read at start-up.
        return Fraction(int(text))
    plain = _plain(text)
    is_prose = re.search(r"[^\W\d_eE]|=|####", plain)
    # Without words it must be just a number: not a date, a list, or an accountant's (99) or 99-.
    return final_number(text) if is_prose or _NUMBER.fullmatch(plain.strip().lstrip("+").rstrip(" .%\\°")) else None


def _plain(text: str) -> str:
    text = _VULGAR_FRACTION.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]), text)
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return re.sub("  +", " ", text)


def _braced(text: str) -> str:
    """Return the text up to the brace that closes a box, or none if the box was cut off."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return ""


def _value(number: re.Match[str] | None) -> Fraction | None:
    if number is None or len(number[0]) > MAX_DIGITS or re.search(r"[eE][-+]?\d{4}", number[0]):
        return None
    text = number.string
    if _JOINED_BEFORE.search(text, max(0, number.start() - 8), number.start()) or _JOINED_AFTER.match(
        text, number.end()
    ):
        return None
    whole = Fraction(number["whole"] or 0)
    top = Fraction(re.sub("[, ]", "", number["top"]))
    bottom = Fraction(re.sub("[, ]", "", number["bottom"] or "1"))
    if bottom == 0:
        return None
    value = whole + top / bottom
    return -value if number["minus"] else value
