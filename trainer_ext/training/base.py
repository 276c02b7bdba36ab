"""What both trainers add to TRL's: our loading, step metrics, and a guard against non-finite gradients."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch

from ..backends.device import peak_memory, synchronize
from ..messages import InputError, logger
from ..rollout.engine import drop_engine
from ..update.forward import base_model
from .graphed import Graphed
from .lasting import Lasting
from .setup import ModelSetup

MOST_SKIPPED_IN_A_ROW = 10


def bound(function: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments by name, defaults included."""
    call = inspect.signature(function).bind(None, *args, **kwargs)
    call.apply_defaults()
    return dict(list(call.arguments.items())[1:])


def default_output_dir(model: Any, method: str) -> str:
    name = getattr(getattr(model, "config", None), "_name_or_path", model)
    return f"{str(name).split('/')[-1]}-{method}"


class TrainerBase(Graphed, ModelSetup, Lasting):
    _step_started: float | None = None
    _rollout_seconds = 0.0
    _skipped_in_a_row = 0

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
