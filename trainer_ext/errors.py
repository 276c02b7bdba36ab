"""The errors that end a run with one message. They often quote the user's text, which is escaped for the terminal."""

from .log import printable


class _PrintableError(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_PrintableError, ValueError):
    """Something that the user gave cannot be used. The command prints the message with no traceback."""


class RewardError(_PrintableError, RuntimeError):
    """A reward function failed. If it raised, its own error is the cause."""


class ServerError(_PrintableError, RuntimeError):
    """vLLM is down, stalls, or serves something other than the trainer's policy."""
