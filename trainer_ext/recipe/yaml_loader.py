"""PyYAML's loader, with YAML 1.2's scalars, no tags, no repeated keys, and limits on size."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from ..errors import InputError

# A recipe has about a hundred values on three levels. Its longest text is a system prompt.
MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
# Aliases let a small file stand for a huge or endless one, so these count what it expands to.
MAX_VALUES = 20_000
MAX_CHARACTERS = 1024 * 1024

_TAG = "tag:yaml.org,2002:"
_INTEGER = r"[-+]?(?!0\d)\d{1,30}(_\d{3})*"
# Unlike in PyYAML's YAML 1.1, `1e-4` is a number, and `no` and `007` are text.
_SCALARS = {
    "null": r"|~|null|Null|NULL|None",
    "bool": r"(?i:true|false)",
    "int": _INTEGER,
    "float": rf"({_INTEGER}(\.\d*)?|[-+]?\.\d+)([eE][-+]?\d{{1,3}})?|\.inf",
}


class _Loader(yaml.BaseLoader):
    def __init__(self, content: bytes, place: str) -> None:
        super().__init__(content)
        self.place = place
        self.depth = 0
        self.num_values = 0
        self.num_characters = 0

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        """Refuse deep nesting as it is read, before it exhausts the stack."""
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:
            raise InputError(f"{self.place} is nested deeper than the limit of {MAX_DEPTH} levels.")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def expand(self, node: yaml.Node, depth: int = 0) -> yaml.Node:
        """Return a checked copy of `node`, without aliases, merge keys or explicit tags."""
        self.num_values += 1
        if self.num_values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{self.place} expands past the limit of {MAX_VALUES} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode):
            self.num_characters += len(node.value)
        if self.num_characters > MAX_CHARACTERS:
            raise InputError(f"{self.place} expands past the limit of {MAX_CHARACTERS} characters.")
        if not re.fullmatch(rf"{_TAG}(str|int|float|bool|null|seq|map)", node.tag):
            raise self._error(node, "a YAML tag is not allowed. Put a value that starts with ! in quotes")
        if isinstance(node, yaml.ScalarNode):
            return yaml.ScalarNode(_TAG + "str", node.value) if node.style else plain_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(_TAG + "seq", [self.expand(item, depth + 1) for item in node.value])
        pairs = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            self.num_characters += len(key.value)
            if key.value in pairs:
                raise self._error(key, f"`{key.value}` is set twice")
            name = yaml.ScalarNode(_TAG + ("merge" if key.value == "<<" else "str"), key.value, key.start_mark)
            pairs[key.value] = (name, self.expand(item, depth + 1))
        mapping = yaml.MappingNode(_TAG + "map", list(pairs.values()), node.start_mark)
        yaml.constructor.SafeConstructor().flatten_mapping(mapping)
        return mapping

    def _error(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self.place}, line {node.start_mark.line + 1}: {cause}.")


def parse_yaml(content: bytes, place: str) -> yaml.Node | None:
    """Parse and check one YAML document. `place` names it in messages."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{place} is larger than the limit of {MAX_BYTES // 1024} KiB.")
    try:
        loader = _Loader(content, place)
        root = loader.get_single_node()
        return root and loader.expand(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # What PyYAML takes for the name of an alias may be a password that starts with `*`.
        cause = re.sub(r"(alias|anchor|handle) ['\"]\S*", r"\1", f"{error.context or ''} {error.problem}").strip()
        no_break_space = re.search(rb"(?m)(^ *(- *)?|:)\xc2\xa0", content)
        if no_break_space:
            number = content.count(b"\n", 0, no_break_space.end()) + 1
            cause += f". Line {number} has a no-break space where YAML needs a plain one"
        raise InputError(f"{place}{line} is not valid YAML: {cause}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{place} is not plain UTF-8 text: {str(error).splitlines()[0]}.") from error


def plain_scalar(text: str) -> yaml.ScalarNode:
    """Return the node that `text` is without quotes."""
    name = next((name for name, pattern in _SCALARS.items() if re.fullmatch(pattern, text)), "str")
    return yaml.ScalarNode(_TAG + name, text)


def construct(node: yaml.Node, as_text: Collection[str] = ()) -> Any:
    """Build a node's Python value. Scalars of the YAML types in `as_text` stay as they were typed."""
    constructor = yaml.constructor.SafeConstructor()
    text_constructors = {_TAG + name: yaml.SafeLoader.construct_yaml_str for name in as_text}
    constructor.yaml_constructors = constructor.yaml_constructors | text_constructors
    return constructor.construct_document(node)
