"""What both trainers add to TRL's: our loading, step metrics, and a guard against non-finite gradients."""

import inspect
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoProcessor, AutoTokenizer, set_seed
from trl.trainer.utils import model_accepts_images

from ..backends.device import peak_memory, synchronize
from ..formats.tensor import QuantisedTensor
from ..layers.peers import Group
from ..loading.divide import refuse_partial_saves
from ..loading.model import adopt, load_base
from ..loading.source import HUB_OPTIONS
from ..messages import InputError, logger
from ..rollout.engine import drop_engine
from ..update.forward import base_model
from .divided import Divided, check_trained, divided_parameters, peers_for
from .graphed import Graphed
from .lasting import Lasting
from .sharded import Sharded, wants_fsdp

MOST_SKIPPED_IN_A_ROW = 10


def bound(function: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, defaults included."""
    call = inspect.signature(function).bind(None, *args, **kwargs)
    call.apply_defaults()
    return dict(list(call.arguments.items())[1:])


def default_output_dir(model: Any, method: str) -> str:
    name = getattr(getattr(model, "config", None), "_name_or_path", model)
    return f"{str(name).split('/')[-1]}-{method}"


class _NotAlreadyInstantiated(logging.Filter):
    """TRL warns that it ignores `model_init_kwargs` for a loaded model. We used them to load it."""

    def filter(self, record: logging.LogRecord) -> bool:
        return "already instantiated" not in record.getMessage()


class TrainerBase(Graphed, Sharded, Divided, Lasting):
    _step_started: float | None = None
    _rollout_seconds = 0.0
    _skipped_in_a_row = 0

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
            loader = AutoProcessor if model_accepts_images(model) else AutoTokenizer
            hub = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
            given["processing_class"] = loader.from_pretrained(name, **hub, **tokenizer_options)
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

    def end(self) -> None:
        self._free_wrapper()
        # NCCL waits for the graphs that hold its exchanges to be freed.
        drop_engine(base_model(self.model))
        super().end()

    def _free_wrapper(self) -> None:
        """If DDP outlives the process group, it joins gloo's threads while it holds the GIL, and can hang there."""
        self.model_wrapped = self.model
        self.accelerator.free_memory()

    def _clock(self) -> float:
        synchronize(self.args.device)
        return time.perf_counter()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._step_started is None:
            self._step_started, self._rollout_seconds = self._clock(), 0.0
        return super().training_step(*args, **kwargs)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Runs between backward and the optimizer, which skips a parameter that has no gradient."""
        norm = super()._get_grad_norm(model, grad_norm)
        # fp16's loss scaler expects overflows, and skips those steps itself.
        if self.accelerator.scaler is not None or torch.as_tensor(norm).isfinite():
            self._skipped_in_a_row = 0
            return norm
        model.zero_grad(set_to_none=True)
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row == MOST_SKIPPED_IN_A_ROW:
            raise InputError(
                f"The gradient was not finite in {MOST_SKIPPED_IN_A_ROW} steps in a row, and none was applied. Check"
                " the rewards and the data for NaN or infinity, or lower learning_rate."
            )
        logger.warning("Step %d is skipped: its gradient is not finite.", self.state.global_step + 1)
        return norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._step_started is not None:
            metrics = self._metrics["train"]
            metrics["update/seconds"].append(self._clock() - self._step_started - self._rollout_seconds)
            metrics["update/skipped"].append(float(self._skipped_in_a_row > 0))
            metrics["peak_memory_gib"] = [peak_memory(self.args.device) / 2**30]
            self._step_started = None
        super()._maybe_log_save_evaluate(*args, **kwargs)
