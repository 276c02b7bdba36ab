"""Expert parallel training. DDP averages the dense adapters, and the experts' are handled here."""

from datetime import timedelta
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from transformers import Trainer, TrainingArguments

from ..errors import InputError
from ..layers.expert_group import SINGLE_RANK
from ..layers.experts import expert_group_of, experts_modules
from ..layers.lora import expert_shards
from .expert_group import ExpertParallelGroup
from .shard_experts import refuse_partial_saves
from .strategy import ShardedStrategy, ShardSpec, check_shardable


class ExpertParallel(ShardedStrategy):
    """The experts and their adapters are divided within each group of `expert_parallel_size` processes."""

    expert_group: ExpertParallelGroup

    def __init__(self, args: TrainingArguments, expert_group: ExpertParallelGroup) -> None:
        super().__init__(args)
        self.expert_group = expert_group
        self.group = expert_group.group

    @classmethod
    def if_requested(cls, given: dict[str, Any]) -> "ExpertParallel | None":
        """Return the strategy if a trainer's arguments ask for it. What it cannot honor is refused."""
        args = given["args"]
        size = getattr(args, "expert_parallel_size", 1)
        held = expert_group_of(given["model"]) if isinstance(given["model"], nn.Module) else SINGLE_RANK
        if held.size not in (1, size):
            raise InputError(
                f"This model's experts are divided among {held.size} processes. Set expert_parallel_size so."
            )
        if size < 1 or args.world_size % size:
            raise InputError(
                f"expert_parallel_size={size} must divide the number of processes, and the launch gave"
                f" {args.world_size}. Start it with `accelerate launch --multi_gpu --num_processes N`."
            )
        if size == 1:
            return None
        check_shardable(given, "expert_parallel_size")
        if isinstance(held, ExpertParallelGroup) and held.size == size:
            return cls(args, held)
        return cls(args, ExpertParallelGroup(size, args.device, timedelta(seconds=args.ddp_timeout)))

    def prepare(self, trainer: Trainer, by_name: bool) -> None:
        super().prepare(trainer, by_name)
        model = trainer.model
        divided = _divided_parameters(model)
        model._ddp_params_and_buffers_to_ignore += divided
        _check_trained(model, set(divided))
        refuse_partial_saves(model)

    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        return {**expert_shards(model)}

    def reduce_gradients(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        divided = expert_shards(model)
        gradients = {weight: weight.grad for weight in model.parameters() if weight.grad is not None}
        of_experts = [gradient for weight, gradient in gradients.items() if weight in divided]
        of_dense_layers = [gradient for weight, gradient in gradients.items() if weight not in divided]
        # Each holds the sum over its group's tokens. DDP's rule is the mean over all processes.
        for gradient in of_experts:
            if self.args.world_size > self.expert_group.size:
                dist.all_reduce(gradient, group=self.expert_group.replicas)
            gradient /= self.args.world_size
        return of_experts, of_dense_layers


def _divided_parameters(model: nn.Module) -> list[str]:
    """Return the names of the weights that differ from process to process."""
    own = {
        weight
        for _, module in experts_modules(model)
        if "expert_group" in vars(module)
        for weight in module.parameters()
    }
    adapters = expert_shards(model)
    return [name for name, weight in model.named_parameters() if weight in own or weight in adapters]


def _check_trained(model: nn.Module, divided: set[str]) -> None:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    adapters = expert_shards(model)
    for name, weight in trained.items():
        if name in divided and weight not in adapters:
            raise InputError(
                f"With expert_parallel_size, the experts train only through LoRA, and {name} is trainable."
            )
    if trained.keys() <= divided:
        raise InputError("With expert_parallel_size, DDP needs a dense layer to train too. Add to `target_modules`.")
