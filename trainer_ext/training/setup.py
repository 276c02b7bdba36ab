"""Load a trainer's model, and run TRL's constructor on it."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from transformers import set_seed

from ..formats.tensor import QuantisedTensor
from ..layers.peers import Group
from ..loading.base import load_base
from ..loading.divide import refuse_partial_saves
from ..loading.patch import adopt
from ..loading.processor import load_processing_class
from .divided import Divided, check_trained, divided_parameters, peers_for
from .sharded import Sharded, wants_fsdp


class _NotAlreadyInstantiated(logging.Filter):
    """TRL warns that it ignores `model_init_kwargs` for a loaded model. We used them to load it."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "already instantiated" not in record.getMessage()


class ModelSetup(Sharded, Divided):
    def _load_and_init(self, init: Callable[..., None], given: dict[str, Any], **tokenizer_options: Any) -> None:
        """Load the model our way, let TRL add the adapter, and put the result on our ops."""
        args, name, options = given["args"], given["model"], {}
        by_name = not isinstance(name, torch.nn.Module)
        if by_name:
            options = {"trust_remote_code": args.trust_remote_code, "device_map": {"": args.device}}
            options |= {key: value for key, value in (args.model_init_kwargs or {}).items() if value is not None}
        if given["quantization_config"] is not None:
            options["quantization_config"] = given["quantization_config"]
        fsdp = wants_fsdp(given)
        self._peers = peers = peers_for(given)
        self._holders = peers.group if isinstance(peers, Group) else None
        set_seed(args.seed)
        format, rounded = getattr(args, "weight_format", "auto"), getattr(args, "fp8_activations", None)
        model, config, dropout = load_base(
            name, given["peft_config"], format, rounded, options, args.device, peers, layers_later=fsdp
        )
        if by_name and given["processing_class"] is None:
            given["processing_class"] = load_processing_class(name, model, given, options, **tokenizer_options)
        theirs, quiet = logging.getLogger(init.__module__), _NotAlreadyInstantiated()
        if by_name:
            theirs.addFilter(quiet)
        try:
            init(self, **{**given, "model": model, "peft_config": config})
        finally:
            theirs.removeFilter(quiet)
        adopt(self.model, 0.0 if getattr(args, "disable_dropout", False) else dropout)
        if fsdp:
            self._shard()
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            # DDP would start by broadcasting them, though every process has read the same checkpoint.
            self.model._ddp_params_and_buffers_to_ignore = divided_parameters(self.model) + [
                key
                for key, weight in self.model.named_parameters()
                if isinstance(weight, QuantisedTensor) or (by_name and not weight.requires_grad)
            ]
        if peers.size > 1:
            check_trained(self.model)
        if self._holders:
            refuse_partial_saves(self.model)
