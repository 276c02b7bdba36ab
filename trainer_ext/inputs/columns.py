"""Turn a user's columns into those that the trainers read, and name the first row that is wrong."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..messages import InputError

CONVERSATIONS = ("prompt", "completion", "messages")


@dataclass(frozen=True)
class Columns:
    """`sources` maps the trainer's name for a column to the data's. `forms` are the sets of columns that it takes."""

    sources: dict[str, str]
    forms: list[set[str]]
    as_chat: bool = False
    system_prompt: str | None = None

    @property
    def expected(self) -> set[str]:
        return {self.sources.get(name, name) for form in self.forms for name in form} | {*self.sources.values()}

    def resolved(self, present: Collection[str], place: str) -> "Columns":
        """With every column that will be read in `sources`, as this data spells it, and one form."""
        spelt = {name.strip().lower(): name for name in present} | {name: name for name in present}
        sources = {}
        for target in {*self.sources, *(name for form in self.forms for name in form)}:
            name = self.sources.get(target, target)
            if found := spelt.get(name, spelt.get(name.lower())):
                sources[target] = found
            elif target in self.sources:
                raise InputError(f"{place} has no column `{name}`. It has: {', '.join(present)}.")
        form = next((form for form in self.forms if form <= sources.keys()), None)
        if form is None:
            wanted = ", or ".join(" and ".join(f"`{n}`" for n in sorted(each, reverse=True)) for each in self.forms)
            advice = "`prompt_column` and `answer_column` name others."
            raise InputError(f"{place} needs the column {wanted}. It has: {', '.join(present)}. {advice}")
        used = {target: name for target, name in sources.items() if target in form or target in self.sources}
        return Columns(used, [form], self.as_chat, self.system_prompt)

    def convert(self, row: dict[str, Any], place: str) -> dict[str, Any]:
        """For resolved columns. The row keeps its other columns, which reward functions may read."""
        new = {}
        for target, name in self.sources.items():
            value = row.get(name)
            if value is None or value == [] or (isinstance(value, str) and not value.strip()):
                raise InputError(f"{place} has nothing in `{name}`.")
            new[target] = _text_or_messages(value, f"{place}: `{name}`") if target in CONVERSATIONS else value
        if isinstance(new.get("messages"), str):
            raise InputError(f"{place}: `messages` must be a list of messages, each with a role and content.")
        if self.as_chat and isinstance(new.get("prompt"), str):
            new["prompt"] = [{"role": "user", "content": new["prompt"]}]
        chat = isinstance(new.get("prompt"), list)
        if chat and isinstance(new.get("completion"), str):
            new["completion"] = [{"role": "assistant", "content": new["completion"]}]
        elif not chat and isinstance(new.get("completion"), list):
            raise InputError(f"{place} has a plain prompt and a chat completion. Set `prompt_as_chat: true`.")
        for name in ("prompt", "messages") if self.system_prompt else ():
            if name in new and new[name][0]["role"] != "system":
                new[name] = [{"role": "system", "content": self.system_prompt}, *new[name]]
        return row | new


def _text_or_messages(value: Any, place: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        # A table's cell holds messages as JSON.
        with suppress(ValueError, RecursionError):
            if _are_messages(parsed := json.loads(value)):
                return parsed
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not (isinstance(value, str) or _are_messages(value)):
        raise InputError(f"{place} must be text, or a list of messages that each have a role and content.")
    return value


def _are_messages(value: Any) -> bool:
    def whole(message: Any) -> bool:
        said = isinstance(message, dict) and (
            isinstance(message.get("content"), str | list) or message.get("tool_calls")
        )
        return bool(said) and isinstance(message.get("role"), str)

    return isinstance(value, list) and bool(value) and all(map(whole, value))
