"""The tool of the multi-turn recipe. TRL describes it to the model from its signature and docstring."""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: str, right: float) -> float:
    """Do one step of arithmetic.

    Args:
        left: The first number.
        operation: One of + - * /
        right: The second number.

    Returns:
        The result.
    """
    return OPERATIONS[operation](float(left), float(right))
