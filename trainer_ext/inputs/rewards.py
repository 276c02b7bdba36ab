"""The rewards that a recipe can name, and the import of its own functions."""

import re
import sys
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any

from ..messages import InputError

NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def final_number(text: object) -> Decimal | None:
    """The first number after the last `####` or `\\boxed{`, or else the last number."""
    if isinstance(text, float):
        return Decimal(str(text))
    *before, end = re.split(r"####|\\boxed\{", str(text).replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    found = (NUMBER.findall(end)[:1] if before else []) or NUMBER.findall(" ".join([*before, end]))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def final_number_reward(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 where a completion's final number has the value of its answer's, and otherwise 0."""
    texts = [each if isinstance(each, str) else each[-1].get("content") or "" for each in completions]
    pairs = zip(map(final_number, texts), map(final_number, answer), strict=True)
    return [float(given is not None and given == wanted) for given, wanted in pairs]


def load_reward(name: str, recipe: Path | None) -> Any:
    if name == "final_number_reward":
        return final_number_reward
    if name == "get_soft_overlong_punishment":
        # The lengths that `trl grpo` gives it.
        return import_module("trl.rewards").get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    if name in TRL_REWARDS:
        if "accuracy" in name and not import_module("trl.import_utils").is_math_verify_available():
            raise InputError(f"{name} needs a package that is not installed: pip install math_verify.")
        return getattr(import_module("trl.rewards"), name)
    if not re.search("[.:]", name):
        known = ", ".join(("final_number_reward", *TRL_REWARDS, "get_soft_overlong_punishment"))
        raise InputError(
            f"The reward {name!r} is neither an import path, as in my_module.my_reward, nor one of {known}."
        )
    return load_function(name, "reward", recipe)


def load_function(name: str, what: str, recipe: Path | None) -> Any:
    """`module.function` or `module:function`, also from the working folder and the recipe's."""
    if not (parts := re.fullmatch(r"(\w[\w.]*)[.:](\w+)", name)):
        raise InputError(f"The {what} {name!r} is not an import path, as in my_module.my_function.")
    folders = [Path.cwd(), *([recipe.absolute().parent] if recipe else [])]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    try:
        function = getattr(import_module(parts[1]), parts[2])
    except Exception as error:
        raise InputError(f"The {what} {name} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise InputError(f"The {what} {name} is a {type(function).__name__}, not a function.")
    return function
