"""How the library speaks to its user: an error for bad input, and log lines that appear once."""

import logging
import re
from functools import cache
from typing import Any

logger = logging.getLogger("trainer_ext")


class InputError(ValueError):
    """Something that the user gave cannot be used. The command prints the message with no traceback."""


class RewardError(RuntimeError):
    """A reward function raised. Its own error is the cause."""


class ServerError(RuntimeError):
    """vLLM is down, stalls, or serves something other than the trainer's policy."""


def printable(value: Any) -> Any:
    """Text, or lists and mappings of it, with control characters spelt out so that a terminal cannot obey them."""
    if isinstance(value, str):
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", value)
    if isinstance(value, dict):
        return {key: printable(item) for key, item in value.items()}
    return [printable(item) for item in value] if isinstance(value, list) else value


@cache
def say_once(message: str, level: int = logging.WARNING) -> None:
    logger.log(level, message)
