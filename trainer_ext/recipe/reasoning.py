"""Tell a completion's reasoning from its answer."""

import re

# What opens and what closes reasoning, in the text of the models' chat templates.
REASONING_MARKERS = (
    ("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Nemotron, MiniMax, Kimi and most others
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("◁think▷", "◁/think▷"),  # Kimi-VL
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|channel|>analysis", "<|channel|>final<|message|>"),  # gpt-oss
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("<|content_thinking|>", "<|content_text|>"),  # Inkling
    ("Here is my thought process:", "Here is my response:"),  # Granite
)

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
