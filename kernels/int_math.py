"""Integer helpers for host code. Triton's own need Triton installed, and take far longer to call."""


def cdiv(numerator: int, denominator: int) -> int:
    """Divide, rounding up."""
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    """Return the smallest power of 2 that is at least `value`, which must be positive."""
    return 1 << (value - 1).bit_length()
