"""`load_model`: a checkpoint or a model in, and the same model on our kernels out."""

import os
from dataclasses import replace
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from ..errors import InputError
from ..layers.expert_group import SINGLE_RANK, ExpertGroup
from ..models.batch_invariance import (
    device_obstacle,
    refuse_batch_invariance,
    set_batch_invariant,
    wants_batch_invariance,
)
from ..models.hub_kernels import settle_hub_kernels
from ..models.inspection import base_model
from ..models.patch import patch_model
from ..platforms.device import default_device, detect
from .adapters import attach_adapter, for_classifier
from .base import LoadedModel, load_base
from .base_record import checksum, comparable_weights, fingerprint
from .gates import restore_gates
from .hf_quantizer import METHOD
from .late_adapters import adopt_late_adapters
from .origin import Origin, describe_origin, origin_of, restore_tokens, set_origin, with_loaded_format
from .precision import upcast_trained_weights
from .request import LoadRequest, pin_revision, resolve_request
from .saving import record_base_on_save
from .source import read_source


def load_model(
    name_or_model: str | os.PathLike[str] | PreTrainedModel | PeftModel,
    peft_config: PeftConfig | None = None,
    adapter: str | os.PathLike[str] | None = None,
    weight_format: str = "auto",
    *,
    fp8_activations: bool | None = None,
    batch_invariant: bool | None = None,
    **from_pretrained_kwargs: Any,
) -> PreTrainedModel | PeftModel:
    """Return an ordinary transformers or PEFT model that runs on our kernels.

    `name_or_model` is a Hub name or a folder, of a model or of an adapter, or a model, which is changed in place.
    `peft_config` adds a new adapter; `adapter` loads a saved one, trainable. `weight_format` is auto (the checkpoint's
    own), bf16, fp8, nvfp4 or mxfp4. `fp8_activations` quantizes the inputs of FP8 weights too (W8A8). With a saved
    adapter, whatever is not given here is as it was in training. With `batch_invariant`, `generate` and the trainers
    give a token numbers that depend on nothing but its own sequence.
    """
    batch_invariant = wants_batch_invariance(batch_invariant, name_or_model)
    if batch_invariant:
        device = name_or_model.device if isinstance(name_or_model, PreTrainedModel | PeftModel) else default_device()
        refuse_batch_invariance(device_obstacle(detect(device)))
    request = resolve_request(name_or_model, adapter, weight_format, fp8_activations, from_pretrained_kwargs)
    model = load_requested(request, peft_config)
    set_batch_invariant(base_model(model), batch_invariant)
    return model


def load_requested(
    request: LoadRequest, peft_config: PeftConfig | None = None, expert_group: ExpertGroup = SINGLE_RANK
) -> PreTrainedModel | PeftModel:
    """Load a model as `load_model` does, with its experts sharded among `expert_group`."""
    model, new_config, dropout = load_with_saved_adapter(request, peft_config, expert_group=expert_group)
    if new_config:
        model = get_peft_model(model, new_config)
    patch_model(model, dropout)
    adopt_late_adapters(base_model(model))
    if isinstance(model, PeftModel):
        prepare_adapter(model)
    return model


def prepare_adapter(model: PeftModel) -> None:
    """Make a PEFT model train in fp32, and save its base record. Doing it again changes nothing."""
    upcast_trained_weights(model.get_base_model())
    record_base_on_save(model)
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        # Losses read the head's weight and bias, and this wrapper passes on only the weight.
        vars(head)["bias"] = head.original_module.bias


def load_with_saved_adapter(
    request: LoadRequest,
    peft_config: PeftConfig | None,
    train_on: torch.device | None = None,
    expert_group: ExpertGroup = SINGLE_RANK,
    defer_layers: bool = False,
) -> LoadedModel:
    """Load the base, note its origin, and attach the request's adapter."""
    saved = request.adapter
    if peft_config is not None and saved is not None:
        raise InputError(
            f"{saved.name} is a saved adapter, and `peft_config` would start a new one. Leave one of them out. To start"
            " a new adapter on top of it, merge it first with `trainer-ext export --to merged`."
        )
    # A model's weights are read before they are quantized in place.
    origin = _origin_of_object(request.base) if isinstance(request.base, PreTrainedModel | PeftModel) else None
    model, new_config, dropout = load_base(
        request.base,
        peft_config,
        request.weight_format,
        request.fp8_activations,
        request.options,
        train_on,
        expert_group,
        defer_layers,
        saved.config if saved else None,
        request.task,
    )
    settle_hub_kernels(base_model(model))  # Before a trainer's constructor switches its mode.
    origin = origin or _origin_of_checkpoint(model, request)
    record = with_loaded_format(origin.record, model, bool(request.fp8_activations))
    if new_config:
        record = replace(record, lora_dropout=dropout)
    if saved:
        record = replace(record, lora_dropout=saved.dropout)
        origin = replace(origin, tokenizer=str(saved.folder.absolute()) if saved.has_tokenizer else None)
    set_origin(model, replace(origin, record=record))
    if saved is None:
        return LoadedModel(model, new_config, dropout)

    if saved.record:
        weights = comparable_weights(model)
        request.check_base({name: checksum(weights[name]) for name in saved.record.fingerprint if name in weights})
    restore_gates(base_model(model), saved.record)
    if request.task and saved.config.task_type != request.task:
        saved = for_classifier(saved, model, request.task)
    model = attach_adapter(model, saved)
    if saved.record:
        restore_tokens(model.get_base_model(), saved.record)
    return LoadedModel(model, None, 0.0)


def _origin_of_object(model: PreTrainedModel | PeftModel) -> Origin:
    base = base_model(model)
    origin = origin_of(base)
    if origin is None:
        # transformers keeps no note of the revision. If it was not the cached `main`, the fingerprint shows it.
        revision = model.active_peft_config.revision if isinstance(model, PeftModel) else None
        options = {"revision": revision, "local_files_only": True}
        return describe_origin(base, pin_revision(base.name_or_path, options) if base.name_or_path else {})
    if isinstance(model, PeftModel):
        return origin
    # An earlier adapter may have been merged in since.
    return replace(origin, record=replace(origin.record, fingerprint=fingerprint(base)))


def _origin_of_checkpoint(model: PreTrainedModel, request: LoadRequest) -> Origin:
    origin = describe_origin(model, request.options)
    if getattr(model, "quantization_method", METHOD) != METHOD:
        return origin  # Another library's quantization has no format of ours.
    stored = read_source(model.name_or_path, **request.options).format("auto")
    return replace(origin, record=replace(origin.record, checkpoint_format=stored))  # type: ignore[arg-type]
