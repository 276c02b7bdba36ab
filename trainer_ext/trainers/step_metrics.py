"""Time the parts of a step, and keep gradients that are not finite from the optimizer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import InputError
from ..log import logger
from ..platforms.device import synchronize

# One bad batch is skipped. So many in a row mean that the cause will not pass.
MAX_SKIPPED_IN_A_ROW = 10
_ADVICE = "Check the model, the rewards and the data for NaN or infinity, or lower learning_rate."


@dataclass
class Span:
    seconds: float = 0.0


class StepTimer:
    """Measures the update: a step's time, less the spans that are measured apart, such as rollouts and rewards."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.started: float | None = None
        self.seconds_apart = 0.0

    def now(self) -> float:
        synchronize(self.device)
        return time.perf_counter()

    def start(self) -> None:
        """Start the step, unless an earlier micro-batch has."""
        if self.started is None:
            self.started = self.now()
            self.seconds_apart = 0.0

    @contextmanager
    def apart(self) -> Iterator[Span]:
        """Measure the block, and leave it out of the update's time."""
        span = Span()
        start = self.now()
        yield span
        span.seconds = self.now() - start
        self.seconds_apart += span.seconds

    def finish(self) -> float | None:
        """End the step, and return the update's seconds. Return None if no step was started."""
        if self.started is None:
            return None
        seconds = self.now() - self.started - self.seconds_apart
        self.started = None
        return seconds


@dataclass
class GradientGuard:
    """Drops the steps whose gradient is not finite, and ends a run that cannot learn."""

    any_applied: bool = False
    skipped_in_a_row: int = 0

    def check(self, model: nn.Module, norm: torch.Tensor | float, step: int, loss_is_scaled: bool) -> None:
        """Clear the gradients if `norm` is not finite. The optimizer skips a parameter that has none."""
        if torch.as_tensor(norm).isfinite():
            self.any_applied = True
            self.skipped_in_a_row = 0
            return
        if loss_is_scaled:
            # fp16's loss scaler expects overflows, and skips those steps itself.
            return
        model.zero_grad(set_to_none=True)
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise InputError(
                f"The gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, and none was applied. {_ADVICE}"
            )
        logger.warning("Step %d is skipped: its gradient is not finite.", step)

    def check_trained(self, steps: int) -> None:
        if steps and not self.any_applied:
            raise InputError(f"Nothing was trained: the gradient was not finite in any of the {steps} steps. {_ADVICE}")
