"""Bring the rows of a prompt into one micro-batch, so that the update runs the prompt once."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

Batch = dict[str, Any]
BY_COMPLETION_TOKEN = {
    "completion_ids", "completion_mask", "old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps",
    "tool_mask",
}  # fmt: skip
ROUTES = "rollout_routes"
BY_ROW = {"prompt_ids", "prompt_mask", "advantages", ROUTES}


def only_text(batch: Batch) -> bool:
    return not set(batch) - BY_COMPLETION_TOKEN - BY_ROW - {"num_items_in_batch"}


def regrouped(batches: list[Batch], steps: list[list[int]]) -> list[Batch]:
    """`steps[i]` lists the optimizer steps that use micro-batch i. No row changes its steps."""
    if not only_text(batches[0]):
        return batches
    runs = groupby(zip(steps, batches, strict=True), key=lambda pair: pair[0])
    return [batch for _, run in runs for batch in _by_prompt([batch for _, batch in run])]


def _by_prompt(batches: list[Batch]) -> list[Batch]:
    prompts = torch.cat([batch["prompt_ids"] for batch in batches])
    order = prompts.cpu().unique(dim=0, return_inverse=True)[1].argsort(stable=True).chunk(len(batches))
    width, results = max(batch["completion_ids"].shape[1] for batch in batches), [dict(each) for each in batches]
    for key in batches[0].keys() - {"num_items_in_batch"}:
        pieces = [batch[key] for batch in batches]
        if key in BY_COMPLETION_TOKEN:
            pieces = [pad(piece, (0, width - piece.shape[1])) for piece in pieces]
        rows = torch.cat(pieces) if isinstance(pieces[0], Tensor) else [row for piece in pieces for row in piece]
        for result, chosen in zip(results, order, strict=True):
            result[key] = rows[chosen] if isinstance(rows, Tensor) else [rows[index] for index in chosen]
    return results
