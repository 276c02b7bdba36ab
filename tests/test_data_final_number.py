"""Read the final number of a text by its value."""

from fractions import Fraction

import pytest

from trainer_ext.data.final_number import answer_value, final_number

NUMBERS = {
    "It is 1,000.": 1000,
    "so 5 + 995\n#### 1000": 1000,
    "007": 7,
    "#### 18\nQuestion 2": 18,
    "#### Answer: $18 for 2": 18,
    "#### Step 2\nThe result is 40.": 40,
    "#### 2. Add them\n6 times 7 is **42**": 42,
    "$2.50": "2.5",
    "only .5": "0.5",
    "10-3": 3,
    "12 or 13": 13,
    "\N{MINUS SIGN}4": -4,
    "12 000": 12000,
    "1\N{NARROW NO-BREAK SPACE}234\N{NARROW NO-BREAK SPACE}567": 1234567,
    "1e3": 1000,
    r"1.5 \times 10^{-3}": "0.0015",
    "7/2": "3.5",
    "1 1/2 cups": "1.5",
    "2½": "2.5",
    "25 m^2": 25,
    "$5/hour": 5,
    "50%": 50,
    r"\boxed{1/2}": "1/2",
    r"\frac{1}{3}": "1/3",
    r"\boxed{-\dfrac{1}{2}} of 4": "-1/2",
    r"\boxed{1\frac12}": "3/2",
    r"\boxed{-\$5}": -5,
    r"\boxed{1{,}200 \text{ cm}^2}": 1200,
    r"\boxed{12\,000}": 12000,
    r"\boxed{2x = 90^\circ}": 90,
}
NO_NUMBER = [
    "none",
    "3,5",
    "1,2",
    "1.234,56",
    "1.2.3",
    "3:30",
    "3/4/2020",
    "#DIV/0!",
    "1/0",
    "2^{10}",
    r"\frac{x}{2}",
    r"\boxed{\sqrt{2}}",
    r"\boxed{2\pi}",
    r"\boxed{1, 2}",
    r"\boxed{12",
    "1e999999999",
    "9" * 100_000,
]


@pytest.mark.parametrize(("text", "value"), NUMBERS.items())
def test_the_final_number_is_read_by_value(text, value):
    assert final_number(text) == Fraction(value)


@pytest.mark.parametrize("text", NO_NUMBER, ids=lambda text: text[:20])
def test_a_piece_of_something_else_is_no_number(text):
    assert final_number(text) is None and answer_value(text) is None
