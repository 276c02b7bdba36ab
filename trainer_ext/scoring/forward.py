"""The forward that every loss uses: packed where it can be, on the rollout's routes, and with the chunked LM head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ..kernels.logprobs_ref import LogitTransform
from ..layers.forward_batch import ForwardBatch, set_forward_batch
from ..layers.lm_head import LMHead, TokenScores, score_logits
from ..log import log_once
from ..models.batch_invariance import refuse_batch_invariance
from ..models.inspection import (
    adapter_obstacle,
    experts_per_token,
    is_batch_invariant,
    logit_transform,
    recurrent_layer_types,
)
from ..models.probe import probe, run_backbone
from .packing import TokenLayout, packed_layout, padded_layout, sequence_starts, trailing_padding, unmoved_layout
from .routing import RoutingMetrics, router_aux_loss, routes_by_token, routing_metrics, without_stale_routes

IGNORE_INDEX = -100
# The inputs that packing rebuilds. Padding-free collators may add the last five, which `position_ids` implies.
PACKABLE_INPUTS = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
}
# A multimodal model's processor adds these to any text. They are zero where there is no image.
MODALITY_INPUTS = {"token_type_ids", "mm_token_type_ids"}


@dataclass(frozen=True)
class ScoringOptions:
    """How to score a batch.

    Attributes:
        routes: Each row's [tokens, MoE layers, top_k] from the rollout.
        num_stale: For each row, how many of its first scored tokens earlier weights sampled. Their routes, and
            their prompt's, are not compared.
        replay: Whether tokens go to those experts. Otherwise the routes are only compared.
        with_aux_loss: Whether to compute the router's auxiliary loss.
        with_routing_metrics: Whether to compute `Scores.routing`.
        pack: False keeps the batch padded.
        head_dtype: The type of the LM head's matmul, if not its weight's.
        layer_runner: For the `ForwardBatch`.
    """

    temperature: float = 1.0
    routes: list[Tensor] | None = None
    num_stale: Tensor | None = None
    replay: bool = True
    with_aux_loss: bool = False
    with_routing_metrics: bool = False
    pack: bool = True
    head_dtype: torch.dtype | None = None
    layer_runner: Callable[..., Tensor] | None = None


class Scores(NamedTuple):
    """The fields of `TokenScores` have the shape of the labels, and are zero where there is no label."""

    logprobs: Tensor
    entropies: Tensor
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor
    aux_loss: Tensor | None
    routing: RoutingMetrics | None


class HiddenStates(NamedTuple):
    """`hidden` is the backbone's output for the needed tokens, row after row: [tokens, hidden]."""

    hidden: Tensor
    aux_loss: Tensor | None
    routing: RoutingMetrics | None


@dataclass(frozen=True)
class _Forward:
    """A batch, laid out for the model.

    Attributes:
        slots: The forward's token for each needed place of the batch, row after row.
        counts: For each token of the forward, how many of the batch's it stands for.
        rollout_routes: The routes to compare with: those that the current weights gave the tokens in the rollout.
    """

    inputs: dict[str, Any]
    batch: ForwardBatch
    slots: Tensor
    counts: Tensor
    rollout_routes: Tensor | None


def can_pack(model: PreTrainedModel) -> bool:
    """Return whether sequences can lie end to end, and log why not."""
    reason = adapter_obstacle(model) or probe(model).packing
    if hasattr(model.get_input_embeddings(), "neftune_noise_alpha"):
        reason = "NEFTune's noise depends on the length of a row"
    if reason:
        log_once(f"{type(model).__name__} updates on padded rows, which is slower, because {reason}.")
    return not reason


def recurrent_row_layout(model: PreTrainedModel, inputs: dict[str, Any]) -> TokenLayout | None:
    """Return the layout that keeps a collator's packed row as it is, if the model has recurrent layers that we run.

    transformers' own refuse such a row, unless their kernel packages are installed.
    """
    position_ids = inputs.get("position_ids")
    is_one_row = position_ids is not None and position_ids.shape[:-1] == (1,) and inputs.get("attention_mask") is None
    if not (is_one_row and inputs.get("input_ids") is not None and recurrent_layer_types(model)):
        return None
    starts = sequence_starts(inputs["position_ids"].cpu())
    if starts.sum() == 1 or adapter_obstacle(model) or probe(model).packing:
        return None
    return unmoved_layout(starts)


def packed_hidden_states(
    model: PreTrainedModel, inputs: dict[str, Any], needed: Tensor, options: ScoringOptions
) -> HiddenStates:
    """Run the backbone, and return its output where `needed` [rows, columns] is true.

    `inputs` are the model's keyword arguments. With any but PACKABLE_INPUTS, such as images, the batch stays padded.
    Sequences that are the same up to their first needed token run that part once.
    """
    forward = _lay_out(model, inputs, needed.cpu(), needed.device, options)
    return _run_backbone(model, forward, options)


def lm_head_of(model: PreTrainedModel, options: ScoringOptions) -> LMHead:
    """Return the head that gives the model's logits from its hidden states, unless `probe` finds an obstacle."""
    transform = logit_transform(model, options.temperature)
    return LMHead.of(model.get_output_embeddings(), transform, options.head_dtype, is_batch_invariant(model))


def score_tokens(model: PreTrainedModel, inputs: dict[str, Any], labels: Tensor, options: ScoringOptions) -> Scores:
    """Score `labels[i, j]`, which is the token that follows column j of row i, or IGNORE_INDEX.

    The forward is that of `packed_hidden_states`.
    """
    scored = (labels != IGNORE_INDEX).cpu()
    forward = _lay_out(model, inputs, scored, labels.device, options)
    places = scored.flatten().nonzero()[:, 0].to(labels.device)
    targets = labels.flatten()[places]
    if reason := probe(model).head:
        log_once(f"{type(model).__name__} builds all its logits at once, which takes more memory, because {reason}.")
        with set_forward_batch(forward.batch, model.config.get_text_config()):
            output = type(model).forward(model, **{**forward.inputs, "use_cache": False})
        logits = output.logits.flatten(0, 1)[forward.slots.to(output.logits.device)]
        token_scores = score_logits(logits, targets, LogitTransform(temperature=options.temperature))
        aux_loss, routing = _router_results(model, forward, output, options)
    else:
        hidden, aux_loss, routing = _run_backbone(model, forward, options)
        token_scores = lm_head_of(model, options).score(hidden, targets)
    by_label = {
        name: values.new_zeros(labels.numel()).index_copy(0, places, values).view(labels.shape)
        for name, values in token_scores._asdict().items()
    }
    return Scores(**by_label, aux_loss=aux_loss, routing=routing)


def next_token_labels(labels: Tensor) -> Tensor:
    """Shift labels that are aligned with the inputs, as transformers has them, for `score_tokens`."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def score_completions(
    model: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor, completion_length: int, options: ScoringOptions
) -> Scores:
    """Score the real tokens in the last `completion_length` columns. The results are [rows, completion_length]."""
    labels = input_ids.masked_fill(attention_mask == 0, IGNORE_INDEX)
    labels[:, :-completion_length] = IGNORE_INDEX
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    scores = score_tokens(model, inputs, next_token_labels(labels), options)
    columns = slice(-completion_length - 1, -1)
    return scores._replace(**{name: getattr(scores, name)[:, columns] for name in TokenScores._fields})


def _lay_out(
    model: PreTrainedModel, inputs: dict[str, Any], needed: Tensor, device: torch.device, options: ScoringOptions
) -> _Forward:
    """`needed` is on the host. Uploads wait for the device, so they are all made here, before the forward."""
    mask = _real_tokens(inputs, needed.shape)
    layout = _choose_layout(model, inputs, mask, needed, options.pack)
    attention, recurrence = layout.backends(device, is_batch_invariant(model))
    if attention:
        inputs = _packed_inputs(inputs, mask, layout)
    # A prompt-learning adapter adds tokens of its own, so the rollout's positions no longer match.
    rollout_routes = (
        routes_by_token(options.routes, mask, layout, device) if options.routes and "input_ids" in inputs else None
    )
    forced_routes = rollout_routes if options.replay else None
    if rollout_routes is not None and options.num_stale is not None:
        rollout_routes = without_stale_routes(rollout_routes, options.num_stale, needed, layout)
    return _Forward(
        inputs={**inputs, "output_router_logits": True} if options.with_aux_loss else inputs,
        batch=ForwardBatch(attention, recurrence, forced_routes=forced_routes, layer_runner=options.layer_runner),
        slots=layout.slots[needed.flatten()].to(device),
        counts=layout.counts.to(device, torch.float32),
        rollout_routes=rollout_routes,
    )


def _real_tokens(inputs: dict[str, Any], shape: torch.Size) -> Tensor:
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return torch.ones(shape, dtype=torch.bool)
    return mask[:, -shape[1] :].bool().cpu()  # Prefix tuning's mask covers its virtual tokens too.


def _choose_layout(
    model: PreTrainedModel, inputs: dict[str, Any], mask: Tensor, scored: Tensor, pack: bool
) -> TokenLayout:
    if not (pack and can_pack(model)):
        _refuse_padded_rows(model, "packing is off")
        return recurrent_row_layout(model, inputs) or padded_layout(mask)
    attention_mask = inputs.get("attention_mask")
    position_ids = inputs.get("position_ids")
    reason = None
    is_multimodal = model.config.get_text_config() is not model.config
    only_text = {name for name in inputs.keys() & MODALITY_INPUTS if is_multimodal and not inputs[name].any()}
    if others := inputs.keys() - PACKABLE_INPUTS - only_text:
        reason = f"they have `{min(others)}`"
    elif attention_mask is not None and (attention_mask.ndim != 2 or position_ids is not None):
        reason = "they have a custom mask or custom positions"
    elif position_ids is not None and position_ids.shape != mask.shape:
        reason = "they have custom positions"
    elif (scored & ~mask).any():
        reason = "a label follows padding"
    if reason:
        return _stay_padded(model, mask, reason)
    input_ids = inputs["input_ids"].cpu()
    if position_ids is None:
        starts = mask & (mask.cumsum(1) == 1)
    else:
        position_ids = position_ids.cpu()
        starts = sequence_starts(position_ids)
        if position_ids[starts].any():
            return _stay_padded(model, mask, "their positions do not start at 0")
        mask = mask & ~trailing_padding(input_ids, scored, starts)
    return packed_layout(input_ids, mask, scored, starts) if mask.any() else padded_layout(mask)


def _stay_padded(model: PreTrainedModel, mask: Tensor, reason: str) -> TokenLayout:
    _refuse_padded_rows(model, reason)
    log_once(f"Batches stay padded, which is slower, because {reason}.")
    return padded_layout(mask)


def _refuse_padded_rows(model: PreTrainedModel, reason: str) -> None:
    if is_batch_invariant(model):
        refuse_batch_invariance(f"batches would stay padded, on transformers' attention: {reason}")


def _packed_inputs(inputs: dict[str, Any], mask: Tensor, layout: TokenLayout) -> dict[str, Tensor]:
    input_ids = inputs["input_ids"]
    sources = layout.sources.to(input_ids.device)
    positions = inputs["position_ids"] if "position_ids" in inputs else (mask.cumsum(1) - 1).to(input_ids.device)
    return {"input_ids": input_ids.flatten()[None, sources], "position_ids": positions.flatten()[None, sources]}


def _run_backbone(model: PreTrainedModel, forward: _Forward, options: ScoringOptions) -> HiddenStates:
    output = run_backbone(model, forward.batch, **forward.inputs)
    hidden = output.last_hidden_state.flatten(0, 1)
    needed = hidden.index_select(0, forward.slots.to(hidden.device))
    return HiddenStates(needed, *_router_results(model, forward, output, options))


def _router_results(
    model: PreTrainedModel, forward: _Forward, output: ModelOutput, options: ScoringOptions
) -> tuple[Tensor | None, RoutingMetrics | None]:
    """Return the auxiliary loss and the routing metrics, each if the options ask for it."""
    aux_loss = None
    routing = None
    if options.with_aux_loss:
        top_k = experts_per_token(model.config.get_text_config(), default=1)
        aux_loss = router_aux_loss(getattr(output, "router_logits", None), top_k, forward.counts)
    if options.with_routing_metrics:
        routing = routing_metrics(forward.batch.routes, forward.rollout_routes, forward.counts)
    return aux_loss, routing
