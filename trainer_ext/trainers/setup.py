"""Load a trainer's model, and run TRL's constructor on it."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, TaskType
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin, set_seed

from ..errors import InputError
from ..layers.quantized_tensor import format_of
from ..loading.model import load_with_saved_adapter, prepare_adapter
from ..loading.model_card import describe_base_in_card
from ..loading.origin import current_record, origin_of
from ..loading.precision import upcast_model, upcast_trained_weights
from ..loading.processor import load_processing_class
from ..loading.request import LoadRequest, resolve_request
from ..log import log_once
from ..models.batch_invariance import refuse_batch_invariance, set_batch_invariant, wants_batch_invariance
from ..models.inspection import base_model, context_length
from ..models.patch import patch_model
from ..parallel.expert_parallel import ExpertParallel
from ..parallel.fsdp import FSDP2
from ..parallel.strategy import ParallelStrategy
from .added_tokens import add_template_tokens
from .batch_invariance import settings_obstacle, training_obstacle
from .frozen_models import load_named_models, reference_request
from .offload import OffloadHooks


class _NotAlreadyInstantiated(logging.Filter):
    """Drops TRL's warning that it ignores `model_init_kwargs` for a loaded model. We used them to load it."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "already instantiated" not in record.getMessage()


class ModelSetup(OffloadHooks):
    task: TaskType | None = None  # That of the classifier which the trainer trains, if it trains no language model.
    batch_invariance_obstacle: str | None = None  # Why a trainer cannot have that mode, whatever its model.

    def _load_and_init(self, init: Callable[..., None], given: dict[str, Any], **tokenizer_options: Any) -> None:
        """Load the model our way, let TRL add a new adapter, and put the result on our ops.

        `given` are the arguments of `init`, TRL's constructor, by name.
        """
        args = given["args"]
        request = model_request(given, self.task)
        by_name = isinstance(request.base, str)
        # To these checks, a saved adapter is as good as a new one.
        checked = {**given, "peft_config": request.adapter.config} if request.adapter else given
        self.parallel = FSDP2.if_requested(checked) or ExpertParallel.if_requested(checked) or ParallelStrategy(args)
        if given.get("ref_model") is not None and isinstance(self.parallel, FSDP2):
            raise InputError("With FSDP, the reference is the same weights without the adapter. Leave `ref_model` out.")
        has_adapter = checked["peft_config"] is not None or isinstance(given["model"], PeftModel)
        if has_adapter and getattr(args, "sync_ref_model", False):
            raise InputError("`sync_ref_model` needs a separate reference model, so it does not work with an adapter.")
        batch_invariant = wants_batch_invariance(getattr(args, "batch_invariant", None), given["model"])
        if batch_invariant:
            refuse_batch_invariance(
                self.batch_invariance_obstacle or settings_obstacle(args, self.parallel, has_adapter)
            )
        reference = reference_request(given)
        set_seed(args.seed)
        model, config, dropout = load_with_saved_adapter(
            request, given["peft_config"], args.device, self.parallel.expert_group, self.parallel.defers_layers
        )
        if isinstance(model, PeftModel) and "ref" in model.peft_config and model.active_adapter != "ref":
            model.delete_adapter("ref")  # An earlier trainer's. This one's reference is the adapter as it is now.
        if given["processing_class"] is None:
            given["processing_class"] = _processing_class(model, request, given, tokenizer_options)
        self._context_length = context_length(base_model(model))  # TRL prepares the data before it sets `self.model`.
        if isinstance(config, LoraConfig) and getattr(args, "chat_template_path", None):
            tokenizer = getattr(given["processing_class"], "tokenizer", given["processing_class"])
            add_template_tokens(model, tokenizer, config, args.chat_template_path)

        trl_logger = logging.getLogger(init.__module__)
        quiet = _NotAlreadyInstantiated()
        init_kwargs = args.model_init_kwargs
        if by_name or init_kwargs is None:
            trl_logger.addFilter(quiet)
        args.model_init_kwargs = _options_of_other_models(init_kwargs or {}, base_model(model))
        try:
            init(self, **{**given, **load_named_models(given, reference), "model": model, "peft_config": config})
        finally:
            args.model_init_kwargs = init_kwargs
            trl_logger.removeFilter(quiet)

        patch_model(self.model, 0.0 if getattr(args, "disable_dropout", False) else dropout)
        ref_model = getattr(self, "ref_model", None)
        if ref_model is not None:
            patch_model(self.accelerator.unwrap_model(ref_model))
        if isinstance(self.model, PeftModel):
            prepare_adapter(self.model)
            _copy_reference_adapter(self.model)
        else:
            _prepare_full_fine_tune(self.model, ref_model, request)
        if batch_invariant:
            refuse_batch_invariance(training_obstacle(self.model))
        for each in filter(None, (self.model, ref_model)):
            set_batch_invariant(base_model(each), batch_invariant)
        self.parallel.prepare(self, by_name)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            describe_base_in_card(Path(self.args.output_dir), current_record(self.model))


def model_request(given: dict[str, Any], task: TaskType | None = None) -> LoadRequest:
    """Return what a trainer's arguments ask to load."""
    args = given["args"]
    init_kwargs = {key: value for key, value in (args.model_init_kwargs or {}).items() if value is not None}
    adapter = init_kwargs.pop("adapter", None)
    options = {}
    if not isinstance(given["model"], nn.Module):
        options = {"trust_remote_code": args.trust_remote_code, "device_map": {"": args.device}, **init_kwargs}
        if task:
            options["num_labels"] = 1
    elif adapter is not None:
        raise InputError("`model_init_kwargs` cannot add an adapter to a loaded model. Use `load_model(adapter=...)`.")
    if given["quantization_config"] is not None:
        options["quantization_config"] = given["quantization_config"]
    weight_format = getattr(args, "weight_format", "auto")
    request = resolve_request(given["model"], adapter, weight_format, getattr(args, "fp8_activations", None), options)
    return replace(request, task=task)


def _options_of_other_models(init_kwargs: dict[str, Any], policy: PreTrainedModel) -> dict[str, Any]:
    """Return the `model_init_kwargs` with which TRL loads reference and reward models.

    The adapter is the policy's alone. A reference on the Hub's kernels would round otherwise than a policy without.
    """
    options = {key: value for key, value in init_kwargs.items() if key != "adapter"}
    if not policy.use_kernels:
        options.setdefault("use_kernels", False)
    return options


def _processing_class(
    model: PreTrainedModel | PeftModel, request: LoadRequest, given: dict[str, Any], extra: dict[str, Any]
) -> PreTrainedTokenizerBase | ProcessorMixin | None:
    """Load the tokenizer that the saved adapter was trained with, or else that of the base, at the base's revision."""
    origin = origin_of(model)
    assert origin is not None
    options = {"trust_remote_code": given["args"].trust_remote_code, **request.options}
    if origin.tokenizer:
        options = {"trust_remote_code": options["trust_remote_code"]}
        return load_processing_class(origin.tokenizer, base_model(model), given, options, **extra)
    if origin.record.name is None:
        raise InputError("The model came from no checkpoint, so it has no tokenizer. Pass `processing_class`.")
    location = {"revision": origin.record.revision, "subfolder": origin.record.subfolder}
    options |= {key: value for key, value in location.items() if value}
    name = origin.record.path or origin.record.name
    return load_processing_class(name, base_model(model), given, options, **extra)


def _prepare_full_fine_tune(model: PreTrainedModel, ref_model: nn.Module | None, request: LoadRequest) -> None:
    """Upcast what is trained, and give the reference the same precision, so that the KL starts at zero."""
    asked = request.options.get("dtype") or request.options.get("torch_dtype") or "auto"
    if asked == "auto":
        upcast_trained_weights(model)
    elif model.dtype.itemsize == 2:
        log_once(f"With dtype={asked} and no LoRA, small updates are rounded away. Leave it out to train in fp32.")
    if ref_model is not None and model.dtype == torch.float32 and format_of(ref_model) == "bf16":
        upcast_model(ref_model)


def _copy_reference_adapter(model: PeftModel) -> None:
    """Copy the adapter into TRL's "ref" again. TRL skips embeddings, and rounds `modules_to_save`."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        source = weights.get(re.sub(r"\.ref(?=\.|$)", ".default", name))
        if source is not None and source is not weight:
            weight.data = source.detach().clone()
