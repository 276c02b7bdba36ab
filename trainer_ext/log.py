"""The library's logger. Its lines often quote the user's text, so whatever a terminal would obey is escaped."""

import logging
import re
from functools import cache
from typing import Any

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: Any) -> Any:
    """Return text, or lists and mappings of it, with control characters spelled out."""
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda found: _escape(found[0]), value)
    if isinstance(value, dict):
        return {printable(key): printable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [printable(item) for item in value]
    return value


def _escape(character: str) -> str:
    code = ord(character)
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = None
    return True


logger = logging.getLogger("trainer_ext")
logger.addFilter(_escape_record)


@cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    """Log `message`, unless this run has logged it already."""
    logger.log(level, message)
