"""Tell a completion's reasoning from its answer."""

import re

from ..models.specs import REASONING_MARKERS

_OPENERS = tuple(opener for opener, _ in REASONING_MARKERS)
_MARKER = re.compile("|".join(re.escape(marker) for pair in REASONING_MARKERS for marker in pair))


def opens_reasoning(prompt: str) -> bool:
    """Return whether a rendered prompt ends by opening the reasoning. A marker that it only mentions does not count."""
    return prompt.rstrip().endswith(_OPENERS)


def after_reasoning(completion: str, opened: bool = False) -> str | None:
    """Return what follows a completion's reasoning, or None if it never ends. If `opened`, the prompt began it."""
    markers = list(_MARKER.finditer(completion))
    if not markers:
        return None if opened else completion
    return None if markers[-1][0] in _OPENERS else completion[markers[-1].end() :]
