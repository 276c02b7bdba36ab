"""Render messages by a model's chat template, and refuse those that it would leave out."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl.data_utils import prepare_multimodal_messages

from ..errors import InputError
from .chats import Message

# Put into a message to find where it is rendered. No template trims, escapes or parses it.
_MARK = "Zq7Mark{}Xw"
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))


class ChatTemplate:
    """The chat template of a tokenizer or processor, or `source` in its place."""

    def __init__(self, processing_class: PreTrainedTokenizerBase | ProcessorMixin, source: str | None = None) -> None:
        self.processing_class = processing_class
        self.source = source
        self.is_processor = isinstance(processing_class, ProcessorMixin)
        self.tokenizer = processing_class.tokenizer if self.is_processor else processing_class
        self._rendered_kinds: set[tuple[object, ...]] = set()

    def render(self, messages: list[Message], **kwargs: Any) -> str:
        """Return the text of a conversation."""
        return self._apply(messages, tokenize=False, **kwargs)

    def tokenize(self, messages: list[Message], **kwargs: Any) -> dict[str, list[int]]:
        """Return a conversation's `input_ids`, and the masks that `kwargs` ask for."""
        encoding = self._apply(messages, tokenize=True, return_dict=True, **kwargs)
        return {key: value[0] if self.is_processor else value for key, value in encoding.items()}

    def tokenize_text(self, text: str) -> list[int]:
        """Return the ids of plain text."""
        input_ids = self.processing_class(text=text)["input_ids"]
        return input_ids[0] if self.is_processor else input_ids

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Return the messages with their tool calls' arguments as the template takes them: an object, or JSON text."""
        return [
            {**message, "tool_calls": [self._adapt_call(call) for call in message["tool_calls"]]}
            if message.get("tool_calls")
            else message
            for message in messages
        ]

    def adapt_prompt(self, prompt: str | list[Message], **kwargs: Any) -> str | list[Message]:
        """Return a rollout's prompt as the template takes it, and refuse one of which it would leave out a message."""
        if isinstance(prompt, str):
            return prompt
        messages = self.adapt(prompt)
        try:
            self.check_rendered(messages, add_generation_prompt=True, **kwargs)
        except InputError as error:
            raise InputError(f"The prompt {prompt!r:.200}: {error}.") from error
        return messages

    def check_rendered(self, messages: list[Message], **kwargs: Any) -> None:
        """Refuse a message that the template silently leaves out. Each kind of message is tried once."""
        for index, message in enumerate(messages):
            content = message.get("content")
            kind = (message["role"], index == 0, bool(message.get("tool_calls")), type(content))
            if kind in self._rendered_kinds:
                continue
            if message.get("tool_calls"):
                what = "tool calls"
                call = {"function": {"name": _MARK.format(0), "arguments": {"x": _MARK.format(0)}}}
                marked = {**message, "tool_calls": [message["tool_calls"][0] | self._adapt_call(call)]}
            else:
                what = f"the role `{message['role']}`"
                if isinstance(content, list):
                    what += " with a list as its content"
                marked = {**message, "content": _with_marks(content, index)}
            if marked == message:
                continue
            if not _ANY_MARK.search(self.render([*messages[:index], marked, *messages[index + 1 :]], **kwargs)):
                raise InputError(f"the chat template has no place for {what}, and would leave out message {index + 1}")
            self._rendered_kinds.add(kind)

    def context_only_spans(self, messages: list[Message], **kwargs: Any) -> tuple[str, list[tuple[int, int]]]:
        """Return a conversation's text, and the ranges of characters that its messages of `weight: 0` take.

        An assistant's turn, with its reasoning, calls and end-of-turn token, is all that lies between the content of
        its neighbors. Rendering the turns one by one would not do: templates write the last turn differently.
        """
        bounds = list(_context_only_bounds(messages))
        marked = list(messages)
        for index in {bound // 2 for pair in bounds for bound in pair if bound is not None}:
            marked[index] = {**messages[index], "content": _with_marks(messages[index]["content"], index)}
        text = self.render(messages, **kwargs)
        pieces = _ANY_MARK.split(self.render(marked, **kwargs))
        positions: dict[int | None, int] = {}
        position = 0
        for piece, bound in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(piece)
            positions[int(bound)] = position
        if "".join(pieces[::2]) != text or any(bound not in {None, *positions} for pair in bounds for bound in pair):
            raise InputError("the message of `weight: 0` cannot be found in what the chat template makes of the row")
        return text, [(positions.get(start, 0), positions.get(end, len(text))) for start, end in bounds]

    def _apply(self, messages: list[Message], **kwargs: Any) -> Any:
        try:
            if self.is_processor:
                messages = prepare_multimodal_messages(messages)
            return self.processing_class.apply_chat_template(messages, **{"chat_template": self.source, **kwargs})
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template cannot render it: {error}") from error

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in call.get("function", ()):
            return call
        arguments = call["function"]["arguments"]
        if self._takes_objects and isinstance(arguments, str):
            arguments = json.loads(arguments)
        elif not self._takes_objects and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    @cached_property
    def _takes_objects(self) -> bool:
        """Nearly every template takes arguments as an object. A few join them to a string, which fails on one."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
        try:
            self.render([{"role": "user", "content": "x"}, {"role": "assistant", "content": "", "tool_calls": [call]}])
        except InputError as error:
            return not isinstance(error.__cause__, TypeError)
        return True


def _context_only_bounds(messages: list[Message]) -> Iterator[tuple[int | None, int | None]]:
    """Yield the marks that each stretch of `weight: 0` lies between. None stands for an end of the text.

    Mark 2i is the start of message i's content, and mark 2i + 1 is its end.
    """
    for is_assistant, group in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
        run = list(group)
        masked = [index for index in run if messages[index].get("weight") == 0]
        if not is_assistant:
            yield from ((2 * index, 2 * index + 1) for index in masked)
        elif masked == run:
            start = 2 * (run[0] - 1) + 1 if run[0] > 0 else None
            end = 2 * (run[-1] + 1) if run[-1] + 1 < len(messages) else None
            yield start, end
        elif masked:
            raise InputError("assistant messages that follow one another must have the same `weight`")


def _with_marks(content: Any, index: int) -> Any:
    """Put the marks of message `index` around its text, inside any white space that a template may trim."""
    start = _MARK.format(2 * index)
    end = _MARK.format(2 * index + 1)
    if isinstance(content, str):
        return _append(_prepend(content, start), end)
    if not isinstance(content, list):
        return content
    parts = [dict(part) if isinstance(part, dict) else part for part in content]
    texts = [part for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if texts:
        texts[0]["text"] = _prepend(texts[0]["text"], start)
        texts[-1]["text"] = _append(texts[-1]["text"], end)
    return parts


def _prepend(text: str, mark: str) -> str:
    return text.removesuffix(text.lstrip()) + mark + text.lstrip()


def _append(text: str, mark: str) -> str:
    return text.rstrip() + mark + text.removeprefix(text.rstrip())
