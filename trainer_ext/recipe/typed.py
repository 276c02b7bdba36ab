"""Validate settings with pydantic, against the dataclass fields that they name."""

import dataclasses
import difflib
import math
import re
from enum import EnumType
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from ..errors import InputError
from .settings import Given
from .yaml_loader import parse_yaml, plain_scalar

T = TypeVar("T")

# The alternatives of a field's type are tried in this order, so `true` is not text where it can be a boolean.
_TYPE_NAMES = {
    bool: "true or false",
    float: "a number",
    int: "an integer",
    dict: "a mapping",
    str: "text",
    list: "a list",
}
# An integer stays one, for `save_steps: 50`. NaN fails the bound.
_Number = Annotated[
    int | float,
    Field(union_mode="left_to_right"),
    Field(ge=-math.inf),
    BeforeValidator(lambda value: "inf" if value == ".inf" else value),
]
_NUMBERS: dict[type, Any] = {float: _Number, int: Annotated[int, BeforeValidator(TypeAdapter(_Number).validate_python)]}
# How a mapping or a list begins when it is given as JSON or YAML text, as in a flag.
_INLINE = {dict: r"\{", list: r"\[.*\]\Z"}
_CONFIG = ConfigDict(extra="forbid", use_enum_values=True, arbitrary_types_allowed=True)


def typed_values(given: dict[str, Given], *classes: type) -> dict[str, Any]:
    """Give each setting the type of its field. Where two classes have the same field, the later one's counts."""
    fields = {field.name: field for kind in classes for field in dataclasses.fields(kind) if field.init}
    hints = {name: hint for kind in classes for name, hint in get_type_hints(kind).items()}
    values = {}
    for key, setting in given.items():
        if setting.node is None and key not in fields and key.removeprefix("no_") in fields:
            key = key.removeprefix("no_")
            setting = Given(plain_scalar("false"), setting.place)
        if key not in fields:
            advice = "".join(f" Did you mean `{name}`?" for name in difflib.get_close_matches(key.lower(), fields, 1))
            raise InputError(f"{setting.place}: unknown key `{key}`.{advice}")
        values[key] = _field_value(setting, fields[key], hints[key])
    return values


def build(kind: type[T], values: dict[str, Any], place: str) -> T:
    """Make a dataclass from those of `values` that are its fields, and turn its complaints into InputError."""
    fields = [field for field in dataclasses.fields(kind) if field.init]  # type: ignore[arg-type]
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{place}: `{field.name}` is missing.")
    try:
        return kind(**{field.name: values[field.name] for field in fields if field.name in values})
    except (ValueError, TypeError, ImportError, OSError, NotImplementedError) as error:
        raise InputError(f"{place}: {error}") from error


def _field_value(setting: Given, field: dataclasses.Field, hint: Any) -> Any:
    place = f"{setting.place}: `{field.name}`"
    alternatives = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    options = {_base_type(option): option for option in alternatives}
    # transformers declares `fsdp` as text that may also be a bare flag, and one setting as `Literal[False]`.
    if field.metadata.get("const") is True or options.pop(Literal, None):
        options[bool] = bool
    if setting.node is None and bool not in options:
        raise InputError(f"{place} needs a value.")
    value = _validate(setting, options, place)
    enum_values = [member.value for option in alternatives if isinstance(option, EnumType) for member in option]  # type: ignore[var-annotated]
    choices = field.metadata.get("choices") or enum_values
    if enum_values and value.lower() == "false":  # A YAML 1.1 tool has rewritten `save_strategy: no`.
        value = "no"
    if choices and value is not None and value not in choices:
        raise InputError(f"{place} must be one of {', '.join(map(str, choices))}, not {value!r:.80}.")
    return value


def _base_type(option: Any) -> Any:
    return dict if dataclasses.is_dataclass(option) else get_origin(option) or option


def _validate(setting: Given, options: dict[Any, Any], place: str) -> Any:
    """Return the setting as the first of the types in `options` that it fits."""
    value = setting.load(as_text=("bool", "int", "float"))
    if Any in options or (value is None and NoneType in options):
        return setting.load()
    if isinstance(value, str) and any(kind in options and re.match(start, value) for kind, start in _INLINE.items()):
        setting = Given(parse_yaml(value.encode(errors="surrogateescape"), place), setting.place)
        value = setting.load(as_text=("bool", "int", "float"))
    kinds = [kind for kind in _TYPE_NAMES if kind in options]
    for kind in kinds if value is not None else ():
        # The values of a free-form mapping have no declared type, and take YAML's.
        candidate = setting.load() if options[kind] in (dict, dict[str, Any]) else value
        if kind is list and isinstance(candidate, str):
            candidate = [candidate]
        try:
            return TypeAdapter(_NUMBERS.get(kind, options[kind]) | None, config=_CONFIG).validate_python(candidate)
        except ValidationError as error:
            if kind in (list, dict) and isinstance(value, kind):
                raise InputError(f"{place}{_first_problem(error)}.") from None
    found = _TYPE_NAMES.get(type(value), "empty")
    if isinstance(value, str):
        found = f"{value!r:.80}"
    raise InputError(f"{place} must be {' or '.join(_TYPE_NAMES[kind] for kind in kinds)}, not {found}.")


def _first_problem(error: ValidationError) -> str:
    """Say where in a list or mapping the first error is, and what it is. The value is left out: it may be a secret."""
    problem = error.errors()[0]
    steps = [f", item {step + 1}" if isinstance(step, int) else f", `{step}`" for step in problem["loc"]]
    return f"{''.join(steps)}: {problem['msg']}"
