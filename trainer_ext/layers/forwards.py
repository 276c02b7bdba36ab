"""Give modules another forward for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def with_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Each module must be using its class's forward, and goes back to it."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
