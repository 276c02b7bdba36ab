"""Give a trainer's update and prefill their layer graphs, where the device has them and has room."""

from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..backends import ops
from ..backends.device import free_memory
from ..loading.estimate import GRAPH_ROOM
from ..messages import say_once
from ..replay.layers import LayerGraphs
from ..update.forward import base_model
from .parallel_strategy import ParallelStrategy, ShardedStrategy

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


class Graphed(Trainer):
    parallel: ParallelStrategy

    @cached_property
    def _layer_graphs(self) -> dict[str, LayerGraphs]:
        """By use. Decided once, and the same way whether or not the run was resumed."""
        if not (getattr(self.args, "layer_graphs", True) and ops.has_graphs(self.args.device)):
            return {}
        sharded = isinstance(self.parallel, ShardedStrategy)
        if sharded or self.args.n_gpu > 1 or self.is_deepspeed_enabled or self.args.torch_compile:
            say_once(
                "A divided or compiled model's layers do not run from CUDA graphs: small batches wait for the host."
            )
            return {}
        states = (
            each for state in (self.optimizer.state.values() if self.optimizer else ()) for each in state.values()
        )
        present = sum(each.nbytes for each in states if torch.is_tensor(each) and not each.is_cpu)
        coming = 3 * sum(weight.nbytes for weight in self.model.parameters() if weight.requires_grad)
        if (room := free_memory(self.args.device) + present - coming) < GRAPH_ROOM:
            say_once(
                "Layers do not run from CUDA graphs, so small batches wait for the host: that takes"
                f" {GRAPH_ROOM // 2**30} GiB, and {max(0, room) / 2**30:.1f} is left beside the weights and optimizer."
            )
            return {}
        return {"update": LayerGraphs(training=True), "prefill": LayerGraphs(training=False)}

    def compute_loss_context_manager(self) -> ExitStack:
        graphs, stack = self._layer_graphs.get("update"), super().compute_loss_context_manager()
        if graphs and self.model.training:
            stack.enter_context(graphs.playing(base_model(self.model)))
        return stack

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self.__dict__.pop("_layer_graphs", None)
