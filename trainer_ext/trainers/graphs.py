"""Decide whether a run uses piecewise CUDA graphs, and hold them while it lasts."""

import torch
from torch import nn
from transformers import TrainingArguments

from ..cuda_graphs.piecewise import PiecewiseGraphRunner, new_prefill_runner, supports_piecewise_graphs
from ..log import log_once
from ..platforms.memory import free_memory

MIN_FREE_FOR_GRAPHS = 3 * 2**30  # The graphs keep their workspace, so they are used only with this much to spare.
MIN_FREE_PER_TOKEN = 640 * 2**10  # The workspace grows with the largest batch that they serve.


class LayerGraphs:
    """The layer runners of the update and of prefill: None outside `train()`, and where graphs do not apply."""

    def __init__(self) -> None:
        self.update: PiecewiseGraphRunner | None = None
        self.prefill: PiecewiseGraphRunner | None = None

    def start(
        self, args: TrainingArguments, model: nn.Module, optimizer: torch.optim.Optimizer | None, is_sharded: bool
    ) -> None:
        """Make the runners, if the device has graphs and room for them. A resumed run decides the same way."""
        self.stop()
        if not (getattr(args, "layer_graphs", True) and supports_piecewise_graphs(model, args.device, is_sharded)):
            return
        room = free_memory(args.device) - _optimizer_bytes_to_come(model, optimizer)
        if room < MIN_FREE_FOR_GRAPHS:
            log_once(
                "Layers do not run from CUDA graphs, so small batches wait for the host: that takes"
                f" {MIN_FREE_FOR_GRAPHS // 2**30} GiB, and {max(0, room) / 2**30:.1f} is left beside the weights and"
                " optimizer."
            )
            return
        self.update = PiecewiseGraphRunner(training=True, max_tokens=room // MIN_FREE_PER_TOKEN)
        self.prefill = new_prefill_runner(room)

    def stop(self) -> None:
        self.update = None
        self.prefill = None


def _optimizer_bytes_to_come(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> int:
    """Return the size of the gradients and of Adam's two moments, less what a resumed optimizer already holds."""
    states = [value for state in (optimizer.state.values() if optimizer else ()) for value in state.values()]
    present = sum(value.nbytes for value in states if torch.is_tensor(value) and not value.is_cpu)
    return 3 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) - present
