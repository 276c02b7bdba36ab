"""PEFT's `rank_pattern` and `alpha_pattern`, read and written in time that is linear in their size."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from peft import LoraConfig

from ..errors import InputError

# A pattern that only spells the end of a module's name, with or without anchors and escapes.
_LITERAL = re.compile(r"(?P<start>\^)?(?P<dot>\.\*\\\.)?(?P<name>(?:\w|\\?\.)+)\$?")


class LoraSize(NamedTuple):
    rank: int
    alpha: float


class Patterns:
    """The values of one pattern dictionary. PEFT compiles and tries every pattern for every module."""

    def __init__(self, patterns: dict[str, float] | None, default: float) -> None:
        self.values = [*(patterns or {}).values(), default]
        self.full_names: dict[str, int] = {}
        self.endings: dict[str, int] = {}
        self.expressions: list[tuple[int, re.Pattern[str]]] = []
        for position, pattern in enumerate(patterns or {}):
            literal = _LITERAL.fullmatch(pattern)
            if literal is None:
                self.expressions.append((position, _compile(pattern)))
                continue
            name = literal["name"].replace("\\", "")
            if not literal["dot"]:
                self.full_names.setdefault(name, position)
            if literal["dot"] or not literal["start"]:
                self.endings.setdefault(name, position)

    def value(self, name: str) -> float:
        """Return the value of the first pattern that matches the module `name`, or the default."""
        parts = name.split(".")
        default = len(self.values) - 1
        endings = (".".join(parts[start:]) for start in range(1, len(parts)))
        first = min([self.full_names.get(name, default), *(self.endings.get(end, default) for end in endings)])
        for position, expression in self.expressions:
            if position < first and expression.match(name):
                return self.values[position]
        return self.values[first]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except re.error as error:
        raise InputError(f"The adapter's pattern {pattern[:100]!r} is not valid: {error}.") from error


class LoraSizes:
    """The rank and alpha that a config gives to each module or parameter."""

    def __init__(self, config: LoraConfig) -> None:
        self.ranks = Patterns(config.rank_pattern, config.r)
        self.alphas = Patterns(config.alpha_pattern, config.lora_alpha)

    def checked(self, name: str, rank: float) -> LoraSize:
        """Return the size of the target `name`, whose tensors have `rank`."""
        claimed = self.ranks.value(name)
        if claimed != rank:
            raise InputError(f"The adapter's config gives {name} the rank {claimed}, and its tensors have {rank:g}.")
        return LoraSize(int(rank), self.alphas.value(name))


def write_sizes(config: LoraConfig, sizes: dict[str, LoraSize]) -> None:
    """Make `config` give each target its size, with one pattern for each distinct value."""
    config.r, config.rank_pattern = _grouped({name: size.rank for name, size in sizes.items()})
    config.lora_alpha, config.alpha_pattern = _grouped({name: size.alpha for name, size in sizes.items()})


def _grouped(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    default = Counter(values.values()).most_common(1)[0][0]
    names = defaultdict(list)
    for name, value in values.items():
        if value != default:
            names[value].append(re.escape(name))
    return default, {"|".join(group): value for value, group in names.items()}
