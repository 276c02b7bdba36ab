"""Give settings the types of the dataclass fields that they name."""

import dataclasses
import difflib
import re
import typing
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union

from ..messages import InputError
from .settings import Given, Word, read_inline

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NOTHING = ("", "~", "null", "Null", "NULL")
WHOLE = r"[-+]?\d{1,30}(_\d{3})*"
NUMBER = rf"({WHOLE}(\.\d*)?|[-+]?\.\d+)([eE][-+]?\d\d?)?"
NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def typed_values(given: dict[str, Given], *classes: type) -> dict[str, Any]:
    """Where two classes have the same field, the later one's type counts."""
    fields = {
        f.name: (f, hints[f.name])
        for c in classes
        for hints in [typing.get_type_hints(c)]
        for f in dataclasses.fields(c)
        if f.init
    }
    values = {}
    for key, each in given.items():
        name, value = key, each.value
        if value is None and key not in fields and key.startswith("no_"):
            name, value = key.removeprefix("no_"), Word("false")
        if name not in fields:
            close = difflib.get_close_matches(key.lower(), fields, 1)
            raise InputError(f"{each.place}: unknown key `{key}`." + "".join(f" Did you mean `{c}`?" for c in close))
        field, hint = fields[name]
        if field.metadata.get("const") is True:  # transformers declares `fsdp` as text that may also be a bare flag.
            hint = bool | hint
        if value is None and bool not in _kinds(hint):
            raise InputError(f"{each.place}: `{key}` needs a value.")
        values[name] = _convert(Word("true") if value is None else value, hint, f"{each.place}: `{key}`")
        choices = field.metadata.get("choices")
        if choices and values[name] is not None and values[name] not in choices:
            raise InputError(f"{each.place}: `{key}` must be one of {', '.join(choices)}, not {values[name]!r}.")
    return values


def build(kind: type, values: dict[str, Any], place: str) -> Any:
    """An instance from those of `values` that are its fields. Its own complaints become ours."""
    fields = [field for field in dataclasses.fields(kind) if field.init]
    for field in fields:
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{place}: `{field.name}` is missing.")
    try:
        return kind(**{field.name: values[field.name] for field in fields if field.name in values})
    except (ValueError, TypeError, ImportError, OSError, NotImplementedError) as error:
        raise InputError(f"{place}: {error}") from error


def _kinds(hint: Any) -> dict[Any, Any]:
    """Each alternative of a type, by its bare class."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (Union, UnionType) else (hint,)
    return {bool if typing.get_origin(o) is Literal else typing.get_origin(o) or o: o for o in options}


def _convert(value: Any, hint: Any, place: str) -> Any:
    kinds = _kinds(hint)
    record: Any = next(filter(dataclasses.is_dataclass, kinds), None)
    if Any in kinds:
        return _inferred(value)
    inline = isinstance(value, Word) and re.match(r"\{|\[.*\]\Z", value.text)
    if inline and (dict if value.text[0] == "{" else list) in kinds:
        value = read_inline(value.text, place)
    if isinstance(value, dict) and record:
        values = typed_values({key: Given(item, place) for key, item in value.items()}, record)
        return build(record, values, place)
    if isinstance(value, dict) and dict in kinds:
        item_type = (typing.get_args(kinds[dict]) or (str, Any))[1]
        return {key: _convert(item, item_type, f"{place}, `{key}`") for key, item in value.items()}
    if isinstance(value, list) and list in kinds:
        return [_convert(item, (*typing.get_args(kinds[list]), Any)[0], f"{place}, an item") for item in value]
    choices = [member.value for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum) for member in kind]
    if isinstance(value, Word):
        text, absent = value.text.strip(), value.text in NOTHING and not value.quoted
        if NoneType in kinds and (absent or (text == "None" and not value.quoted)):
            return None
        if choices and (text := "no" if text.lower() == "false" else text) in choices:
            return text
        if bool in kinds and (truth := {**TRUTHS, "1": True, "0": False}.get(text.lower())) is not None:
            return truth
        if float in kinds and re.fullmatch(rf"{NUMBER}|\.?inf", text):
            return int(text) if re.fullmatch(WHOLE, text) else float(text.replace(".inf", "inf"))
        if int in kinds and re.fullmatch(NUMBER, text) and float(text).is_integer():
            return int(text) if re.fullmatch(WHOLE, text) else int(float(text))
        if str in kinds and not (choices or absent):
            return value.text
        if list in kinds and not absent:
            return _convert([value], kinds[list], place)
    wanted = " or ".join(NAMES[kind] for kind in kinds if kind in NAMES) or NAMES[dict]
    found = NAMES[type(value)] if not isinstance(value, Word) else repr(value.text[:80]) if value.text else "empty"
    raise InputError(f"{place} must be {'one of ' + ', '.join(choices) if choices else wanted}, not {found}.")


def _inferred(value: Any) -> Any:
    """For a value of any type. As in YAML 1.2, `1e-4` is a number and `no` is text. So is `007`."""
    if isinstance(value, dict):
        return {key: _inferred(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inferred(item) for item in value]
    text = value.text
    if value.quoted or re.match(r"[-+]?0\d", text):
        return text
    if text.lower() in ("true", "false") or text in NOTHING:
        return TRUTHS.get(text.lower())
    return int(text) if re.fullmatch(WHOLE, text) else float(text) if re.fullmatch(NUMBER, text) else text
