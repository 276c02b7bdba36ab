"""Tell which modules can take a forward of ours, and give them one for a while."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def is_stock(module: object, names: Container[str]) -> bool:
    """Whether its class is transformers' own of one of these names. A subclass or a namesake may compute otherwise."""
    return type(module).__name__ in names and type(module).__module__.startswith("transformers.models.")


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
