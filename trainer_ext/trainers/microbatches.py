"""Bring the completions of a prompt into one micro-batch, so that the update runs the prompt once.

Those that fill several are dealt out by length. The longest micro-batch then sets a lower peak of memory, and the
shortest waits less for the host.
"""

from collections import Counter
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.int_math import cdiv
from ..log import log_once

Batch = dict[str, Any]
ROUTES = "rollout_routes"
NUM_STALE = "num_stale_tokens"  # How many of a row's first tokens earlier weights sampled.
SKIPPED = "is_skipped"  # The row has no gradient.
PER_TOKEN_KEYS = {
    "completion_ids",
    "completion_mask",
    "old_per_token_logps",
    "sampling_per_token_logps",
    "ref_per_token_logps",
    "tool_mask",
}
PER_ROW_KEYS = {"prompt_ids", "prompt_mask", "advantages", "old_logps", "teacher_id", ROUTES, NUM_STALE, SKIPPED}
PER_BATCH_KEYS = {"num_items_in_batch"}


def steps_per_generation(args: Any) -> int:
    """Return the micro-batches of one generation batch. Distillation has no such setting: it generates each step."""
    return getattr(args, "steps_per_generation", args.gradient_accumulation_steps)


def regroup_by_prompt(batches: list[Batch], first: int, accumulation_steps: int, num_iterations: int) -> list[Batch]:
    """Sort rows by prompt, across the micro-batches that belong to the same optimizer steps.

    `batches` are one generation batch. The first of them is micro-batch number `first` of its optimizer step.
    """
    if unknown := batches[0].keys() - PER_TOKEN_KEYS - PER_ROW_KEYS - PER_BATCH_KEYS:
        log_once(f"Rows are not regrouped by prompt, so prompts may run more than once: batches hold `{min(unknown)}`.")
        return batches

    def optimizer_steps(index: int) -> list[int]:
        return [(first + turn * len(batches) + index) // accumulation_steps for turn in range(num_iterations)]

    regrouped = []
    for _, indices in groupby(range(len(batches)), optimizer_steps):
        regrouped += _sort_by_prompt([batches[index] for index in indices])
    return regrouped


def _balanced_orders(prompt_numbers: list[int], lengths: list[int], num_batches: int) -> list[list[int]]:
    """Return each micro-batch's rows. A prompt keeps the places that sorting gives it, and deals its longest first."""
    batch_size = cdiv(len(lengths), num_batches)
    orders: list[list[int]] = [[] for _ in range(num_batches)]
    totals = [0] * num_batches
    by_prompt = sorted(range(len(lengths)), key=prompt_numbers.__getitem__)
    for _, members in groupby(enumerate(by_prompt), lambda member: prompt_numbers[member[1]]):
        places, rows = zip(*members, strict=True)
        vacancies = Counter(place // batch_size for place in places)
        for row in sorted(rows, key=lengths.__getitem__, reverse=True):
            index = min(+vacancies, key=totals.__getitem__)
            vacancies[index] -= 1
            totals[index] += lengths[row]
            orders[index].append(row)
    return [sorted(order, key=lambda row: (prompt_numbers[row], row)) for order in orders]


def _sort_by_prompt(batches: list[Batch]) -> list[Batch]:
    prompts = torch.cat([batch["prompt_ids"] for batch in batches]).cpu()
    distinct, prompt_numbers = prompts.unique(dim=0, return_inverse=True)
    if len(distinct) == len(prompts):
        return batches
    lengths = torch.cat([batch["completion_mask"].sum(1) for batch in batches]).tolist()
    orders = _balanced_orders(prompt_numbers.tolist(), lengths, len(batches))
    width = max(batch["completion_ids"].shape[1] for batch in batches)
    results = [dict(batch) for batch in batches]
    for key in batches[0].keys() - PER_BATCH_KEYS:
        pieces = [batch[key] for batch in batches]
        if key in PER_TOKEN_KEYS:
            pieces = [pad(piece, (0, width - piece.shape[1])) for piece in pieces]
        rows = torch.cat(pieces) if isinstance(pieces[0], Tensor) else [row for piece in pieces for row in piece]
        for result, order in zip(results, orders, strict=True):
            result[key] = rows[order] if isinstance(rows, Tensor) else [rows[index] for index in order]
    return results
