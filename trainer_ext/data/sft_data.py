"""Tokenize SFT rows into `input_ids` and `labels`, and see that none is cut unless the user asked."""

import copy
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, Features, IterableDataset, List, Value
from trl import SFTConfig, pack_dataset
from trl.data_utils import common_prefix_length, get_dataset_column_names
from trl.trainer.utils import global_then_local_main_first

from ..errors import InputError
from ..log import log_once, logger
from .arrow import AnyDataset, with_columns
from .chat_template import ChatTemplate
from .chats import Message
from .columns import CHAT_COLUMNS, TEMPLATE_COLUMNS

IGNORE_INDEX = -100
# TRL's default `max_length`, and so the size of the packs that its users are used to.
MIN_PACK_LENGTH = 1024


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenizes a converted row as TRL does, but for messages of `weight: 0`, which get no labels.

    TRL's own passes store messages in Arrow between them, which adds keys to tool calls and changes their numbers.
    """

    template: ChatTemplate
    name: str
    text_field: str
    completion_only: bool
    assistant_only: bool

    def __call__(self, row: dict[str, Any], index: int) -> dict[str, list[int]]:
        try:
            input_ids, labels = self._chat(row) if _is_chat(row) else self._text(row)
        except InputError as error:
            raise InputError(f"Row {index + 1} of the {self.name} dataset: {error}.") from error
        return {"input_ids": input_ids, "labels": row.get("labels", labels)}

    def _text(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        eos_token = self.template.tokenizer.eos_token
        has_prompt = "prompt" in row and "completion" in row
        prompt = row["prompt"] if has_prompt else ""
        completion = row["completion"] if has_prompt else row[self.text_field]
        input_ids = self.template.tokenize_text(prompt + completion.removesuffix(eos_token) + eos_token)
        labels = list(input_ids)
        if has_prompt and self.completion_only:
            self._mask_prompt(labels, self.template.tokenize_text(prompt))
        return input_ids, labels

    def _chat(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        kwargs = {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {})}
        prompt = self.template.adapt(row.get("prompt", []))
        messages = prompt + self.template.adapt(row["completion" if prompt else "messages"])
        encoding = self.template.tokenize(messages, return_assistant_tokens_mask=self.assistant_only, **kwargs)
        self.template.check_rendered(messages, **kwargs)
        input_ids = encoding["input_ids"]
        labels = list(input_ids)
        if prompt and self.completion_only:
            self._mask_prompt(labels, self.template.tokenize(prompt, add_generation_prompt=True, **kwargs)["input_ids"])
        if self.assistant_only:
            if not any(encoding["assistant_masks"]):
                raise InputError("`assistant_only_loss` is set, and the chat template marks no token as an assistant's")
            labels = [
                label if keep else IGNORE_INDEX for label, keep in zip(labels, encoding["assistant_masks"], strict=True)
            ]
        if any(message.get("weight") == 0 for message in messages):
            for start, end in self._context_only_tokens(messages, input_ids, kwargs):
                labels[start:end] = [IGNORE_INDEX] * (end - start)
        return input_ids, labels

    def _mask_prompt(self, labels: list[int], prompt_ids: list[int]) -> None:
        length = common_prefix_length(prompt_ids, labels)
        if length < len(prompt_ids):
            log_once(
                "A prompt's tokens change when its completion follows, because tokens merge across the boundary or the"
                " chat template ends a prompt differently. The loss starts where they differ."
            )
        labels[:length] = [IGNORE_INDEX] * length

    def _context_only_tokens(
        self, messages: list[Message], input_ids: list[int], kwargs: dict[str, Any]
    ) -> list[tuple[int, int]]:
        """Return the ranges of tokens that overlap a message of `weight: 0`."""
        text, spans = self.template.context_only_spans(messages, **kwargs)
        encode = partial(self.template.tokenizer, add_special_tokens=False)
        if not self.template.tokenizer.is_fast:  # It has no offsets.
            firsts = [common_prefix_length(encode(text[:start])["input_ids"], input_ids) for start, _ in spans]
            lasts = [min(len(encode(text[:end])["input_ids"]), len(input_ids)) for _, end in spans]
            return list(zip(firsts, lasts, strict=True))
        starts, ends = zip(*encode(text, return_offsets_mapping=True)["offset_mapping"], strict=True)
        # A processor may put a BOS token before the template's text.
        added = len(input_ids) - len(starts)
        return [(added + bisect_right(ends, start), added + bisect_left(starts, end)) for start, end in spans]


def _is_chat(row: dict[str, Any]) -> bool:
    return isinstance(row.get("prompt", row.get("messages")), list)


def tokenize_dataset(dataset: AnyDataset, tokenize: RowTokenizer, num_proc: int | None) -> AnyDataset:
    """Add `input_ids` and `labels` to converted rows, in one pass that is cached."""
    features = Features({"input_ids": List(Value("int32")), "labels": List(Value("int32"))})
    read = {*CHAT_COLUMNS, *TEMPLATE_COLUMNS, tokenize.text_field, "labels"}
    return with_columns(dataset, tokenize, read, features, f"Tokenizing {tokenize.name} dataset", num_proc)


@dataclass(frozen=True)
class LengthRule:
    """What happens to long rows: they are cut to `max_length` if it is set, and else must fit the model's `context`."""

    name: str
    max_length: int | None
    context: int | None
    keep_end: bool

    def measure(self, labels: list[int], index: int) -> dict[str, Any]:
        """Return a row's length, and whether a token to learn is left after the cut."""
        if self.max_length is None and self.context and len(labels) > self.context:
            raise InputError(
                f"Row {index + 1} of the {self.name} dataset has {len(labels)} tokens, and the model's context is"
                f" {self.context}. Shorten it, or set `max_length` to have long rows cut."
            )
        kept = labels[-(self.max_length or 0) :] if self.keep_end else labels[: self.max_length]
        return {"length": len(labels), "has_label": kept.count(IGNORE_INDEX) < len(kept)}

    def has_label(self, row: dict[str, Any], index: int) -> bool:
        return self.measure(list(row["labels"]), index)["has_label"]


def fit_lengths(
    dataset: AnyDataset, name: str, args: SFTConfig, packing: bool, context: int | None
) -> tuple[AnyDataset, SFTConfig, bool]:
    """Check tokenized rows. Return them with the config and the `packing` by which TRL is to finish them."""
    splits_rows = packing and args.packing_strategy != "bfd"
    if splits_rows or "seq_lengths" in get_dataset_column_names(dataset):
        context = None  # Such a row reaches the model as several sequences.
    keep_end = args.truncation_mode == "keep_end" and not packing
    rule = LengthRule(name, None if splits_rows else args.max_length, context, keep_end)
    dataset, longest = _check_lengths(dataset, rule)
    if not packing or args.max_length is not None:
        return dataset, args, packing
    if longest is None and not splits_rows:
        return _pack_stream(dataset), args, False
    args = copy.copy(args)
    args.max_length = MIN_PACK_LENGTH if splits_rows else max(MIN_PACK_LENGTH, longest or 0)
    return dataset, args, packing


def _check_lengths(dataset: AnyDataset, rule: LengthRule) -> tuple[AnyDataset, int | None]:
    """Report the rows that will be cut, and leave out those with nothing to learn. Also return the longest length.

    A stream is checked as it is read, and its longest row is not known.
    """
    if isinstance(dataset, IterableDataset):
        return dataset.filter(rule.has_label, with_indices=True), None
    with global_then_local_main_first():
        measured = dataset.with_format(None).map(
            rule.measure,
            with_indices=True,
            input_columns="labels",
            remove_columns=dataset.column_names,
            desc=f"Measuring {rule.name} dataset",
        )
    table = measured.with_format("arrow")[:]
    lengths = table["length"].to_numpy()
    has_label = table["has_label"].to_numpy()
    if not has_label.any():
        within = f" within max_length={rule.max_length}. Raise it" if rule.max_length else ""
        raise InputError(f"No row of the {rule.name} dataset has a token to learn{within}.")
    findings = {"have no token left to learn from": np.flatnonzero(~has_label)}
    if rule.max_length is not None:
        findings[f"are cut to max_length={rule.max_length}"] = np.flatnonzero(lengths > rule.max_length)
    for finding, rows in findings.items():
        if len(rows):
            message = "%d of %d %s rows %s. The first is row %d."
            logger.warning(message, len(rows), len(dataset), rule.name, finding, rows[0] + 1)
    if rule.max_length is None and not has_label.all():  # TRL drops them only as it cuts.
        dataset = dataset.select(np.flatnonzero(has_label))
    return dataset, int(lengths.max())


def _pack_stream(stream: IterableDataset) -> IterableDataset:
    """Pack a stream without cutting a row: the packs of each batch of rows hold the longest of them."""
    return stream.select_columns(["input_ids", "labels"]).map(_pack_rows, batched=True)


def _pack_rows(rows: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
    length = max(MIN_PACK_LENGTH, *map(len, rows["input_ids"]))
    packs = list(pack_dataset(Dataset.from_dict(rows).to_iterable_dataset(), length))
    return {name: [pack[name] for pack in packs] for name in packs[0]}
