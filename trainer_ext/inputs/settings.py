"""Read settings from YAML and from flags, as text that has no type yet."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..messages import InputError

SHIPPED = Path(__file__).absolute().parent.parent / "recipes"
MOST_BYTES, MOST_DEPTH, MOST_VALUES = 256 * 1024, 16, 20_000


@dataclass(frozen=True)
class Word:
    """A scalar as it was typed. In quotes it is text, unless the setting's type asks for something else."""

    text: str
    quoted: bool = False


@dataclass(frozen=True)
class Given:
    """`value` is a Word, or a list or dict of such values. `place` is for messages."""

    value: Any
    place: str


def find_file(name: str, shipped: Path = SHIPPED, suffix: str = ".yaml") -> Path:
    """A path, or else the name of a shipped file, with or without its folder and suffix."""
    inside = name.removeprefix("recipes/").removeprefix(f"{shipped.name}/")
    for path in (Path(name).expanduser(), shipped / inside, shipped / f"{inside}{suffix}"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob(f"*{suffix}")))
    raise InputError(f"There is no file {name}. Shipped ones: {names}.")


def beside(name: str, file: Path | None) -> Path | None:
    """What a settings file names: from the working folder, or else from the file's own."""
    places = [Path(name).expanduser(), *([file.parent / name] if file else [])]
    return next((path for path in places if path.exists()), None)


def read_settings(path: Path) -> dict[str, Given]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    root = _compose(content, str(path))
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `key: value` lines." if root else f"{path} is empty.")
    lines = {key.value: key.start_mark.line + 1 for key, _ in root.value if isinstance(key, yaml.ScalarNode)}
    values = _Reader(str(path)).value(root)
    return {
        key: Given(value, f"{path}, line {lines[key]}" if key in lines else str(path)) for key, value in values.items()
    }


def read_inline(text: str, place: str) -> Any:
    """A list or mapping written on one line, as JSON or YAML."""
    return _Reader(place).value(_compose(text.encode(), place))


def read_flags(words: list[str]) -> dict[str, Given]:
    """`--key value`, `--key=value`, `--key one two` for a list, and `--key` alone for true."""
    found: dict[str, list[Word]] = {}
    values = None
    for word in words:
        if parts := re.fullmatch(r"--([A-Za-z][\w-]*)(?:=(.*))?", word, re.DOTALL):
            values = found[parts[1].replace("-", "_")] = [] if parts[2] is None else [Word(parts[2])]
        elif values is None:
            raise InputError(f"{word!r} belongs to no flag. A recipe is given as --config {word}.")
        else:
            values.append(Word(word))
    return {key: Given(each[0] if len(each) == 1 else each or None, "the command line") for key, each in found.items()}


def _compose(content: bytes, place: str) -> Any:
    if len(content) > MOST_BYTES:
        raise InputError(f"{place} is larger than the limit of {MOST_BYTES // 1024} KiB.")
    try:
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise InputError(f"{place} is nested deeper than the limit of {MOST_DEPTH} levels.")
        return yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = f"{error.context or ''} {error.problem}.".strip()
        if unseen := re.search(rb"(?m)(^ *(- *)?|:)\xc2\xa0", content):
            number = content.count(b"\n", 0, unseen.end()) + 1
            cause += f" Line {number} has a no-break space where YAML needs a plain one."
        raise InputError(f"{place}{line} is not valid YAML: {cause}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{place} is not plain UTF-8 text: {str(error).splitlines()[0]}.") from error


class _Reader:
    """Counts values as it goes: aliases let a small file stand for a huge or endless one."""

    def __init__(self, place: str) -> None:
        self.place, self.count = place, 0

    def value(self, node: Any, depth: int = 0) -> Any:
        self.count += 1
        place = f"{self.place}, line {node.start_mark.line + 1}"
        if self.count > MOST_VALUES or depth > MOST_DEPTH:
            raise InputError(f"{self.place} expands past the limit of {MOST_VALUES} values or {MOST_DEPTH} levels.")
        if not re.fullmatch(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
            raise InputError(f"{place}: the tag {node.tag} is not allowed. Settings hold plain values only.")
        if isinstance(node, yaml.ScalarNode):
            return Word(node.value, bool(node.style))
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be plain text.")
            if key.value in own:
                raise InputError(f"{self.place}, line {key.start_mark.line + 1}: `{key.value}` is set twice.")
            value = self.value(item, depth + 1)
            sources = value if isinstance(value, list) else [value]
            if key.value == "<<" and all(isinstance(source, dict) for source in sources):
                for source in reversed(sources):
                    merged |= source
            else:
                own[key.value] = value
        return merged | own
