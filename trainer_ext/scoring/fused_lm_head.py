"""Answer TRL's `model(..., labels=labels, fused_lm_head=True)` call with our forward."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from ..layers.forward_batch import ForwardBatch, set_forward_batch
from ..log import log_once
from ..models.batch_invariance import refuse_batch_invariance
from ..models.inspection import base_model, is_batch_invariant
from .forward import IGNORE_INDEX, ScoringOptions, next_token_labels, recurrent_row_layout, score_tokens


@dataclass
class ScoredOutput(FusedCausalLMOutput):
    """TRL's output, with the routing metrics where they were asked for."""

    routing_flips: Tensor | None = None
    max_load_over_mean: Tensor | None = None


def add_fused_lm_head(model: nn.Module, default_options: Callable[[], ScoringOptions]) -> None:
    """Take over the fused call from TRL's function of this name, which must have been applied first.

    Any other call goes to the forward that was there. A caller may add `scoring_options`, a mapping of the fields of
    `ScoringOptions` to change.
    """
    base = base_model(model)
    trl_forward = base.forward

    # `generate` checks its arguments against this signature.
    @wraps(type(base).forward)
    def forward(self: PreTrainedModel, *args: Any, scoring_options: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            layout = recurrent_row_layout(self, kwargs) if kwargs.get("use_cache") is False else None
            if layout is None:
                return trl_forward(*args, **kwargs)
            with set_forward_batch(ForwardBatch(*layout.backends(self.device)), self.config.get_text_config()):
                return trl_forward(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        if len(args) > 1 or kwargs.keys() & {"support_ids", "score_ids"}:
            if is_batch_invariant(self):
                refuse_batch_invariance(
                    "a call with `support_ids`, `score_ids` or positional arguments takes TRL's head"
                )
            log_once("A fused call with `support_ids`, `score_ids` or positional arguments takes TRL's slower forward.")
            return trl_forward(*args, **kwargs)
        if args:
            kwargs["input_ids"] = args[0]
        return _fused_forward(self, replace(default_options(), **scoring_options or {}), **kwargs)

    base.forward = MethodType(forward, base)


def _fused_forward(
    model: PreTrainedModel,
    options: ScoringOptions,
    fused_lm_head: bool,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    router_aux_loss_coef: float | None = None,
    output_router_logits: bool | None = None,
    use_cache: bool = False,
    return_dict: bool = True,
    **inputs: Any,
) -> ScoredOutput:
    config = model.config.get_text_config()
    if output_router_logits is None:
        output_router_logits = getattr(config, "output_router_logits", False)
    columns = slice(None)
    if shift_labels is None:
        assert labels is not None, "a fused call needs `labels` or `shift_labels`"
        shift_labels = next_token_labels(labels)
        columns = slice(-1)  # TRL leaves out the last column, which has no label.
    scores = score_tokens(model, inputs, shift_labels, replace(options, with_aux_loss=output_router_logits))

    label_mask = shift_labels != IGNORE_INDEX
    num_labels = label_mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    loss = -scores.logprobs.sum() / torch.as_tensor(num_labels)
    if scores.aux_loss is not None:
        if router_aux_loss_coef is None:
            router_aux_loss_coef = getattr(config, "router_aux_loss_coef", 0.0)
        loss = loss + router_aux_loss_coef * scores.aux_loss
    return ScoredOutput(
        loss=loss,
        log_probs=scores.logprobs[:, columns],
        entropy=scores.entropies[:, columns],
        is_top1=scores.is_top1[:, columns],
        mean_logits=scores.mean_logits[:, columns],
        log_sum_sq_probs=scores.log_sum_sq_probs[:, columns],
        label_mask=label_mask[:, columns],
        aux_loss=scores.aux_loss,
        routing_flips=scores.routing.flips if scores.routing else None,
        max_load_over_mean=scores.routing.max_load_over_mean if scores.routing else None,
    )
