"""How the library speaks to its user: an error for bad input, and log lines that appear once."""

import logging
from functools import cache

logger = logging.getLogger("trainer_ext")


class InputError(ValueError):
    """Something that the user gave cannot be used. The command prints the message with no traceback."""


class RewardError(RuntimeError):
    """A reward function raised. Its own error is the cause."""


@cache
def say_once(message: str, level: int = logging.WARNING) -> None:
    logger.log(level, message)
