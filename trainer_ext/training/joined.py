"""Send small micro-batches of one optimizer step through the model together. Each keeps its own loss.

With shared prompts and no padding a micro-batch is often a fraction of the size that its settings allow, and then the
host's time for each layer is more than the GPU's.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..loading.estimate import JOINED_TOKENS
from ..update.forward import Scored, score
from .regroup import ROUTES, Batch, only_text


def _tokens(batch: Batch) -> int:
    prompts = torch.where(batch["prompt_mask"].bool(), batch["prompt_ids"], -1).cpu().unique(dim=0)
    return int((prompts >= 0).sum()) + int(batch["completion_mask"].sum()) + len(batch["prompt_ids"])


def fit_together(batches: list[Batch], most_new: int | None) -> bool:
    """Whether they are no larger than one of them could be, padded."""
    rows, width = batches[0]["prompt_ids"].shape
    if not all(only_text(batch) and batch["prompt_ids"].shape[1] == width for batch in batches):
        return False
    return sum(map(_tokens, batches)) <= min(JOINED_TOKENS, rows * (width + (most_new or 0)))


def score_together(model: Any, batches: list[Batch], **options: Any) -> list[tuple[Tensor, Scored]]:
    """Each batch's token ids, and what `score` gives for it alone. The routing figures are those of them all."""
    ids, masks = (
        [torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for batch in batches]
        for kind in ("ids", "mask")
    )
    widths, sizes = [batch["completion_ids"].shape[1] for batch in batches], [len(each) for each in ids]
    joined = [
        torch.cat([pad(each, (0, max(widths) - width)) for each, width in zip(pieces, widths, strict=True)])
        for pieces in (ids, masks)
    ]
    routes = [row for batch in batches for row in batch.get(ROUTES, ())]
    whole = score(model, joined[0], joined[1], max(widths), pack=True, routes=routes, sizes=sizes, **options)
    return [
        (ids[index], replace(
            whole, logprobs=whole.logprobs.split(sizes)[index][:, :width],
            entropies=whole.entropies.split(sizes)[index][:, :width],
            balance_loss=None if whole.balance_loss is None else whole.balance_loss[index],
        ))
        for index, width in enumerate(widths)
    ]  # fmt: skip
