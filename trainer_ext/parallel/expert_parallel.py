"""Expert parallel: the process groups, token dispatch and combine, sharding a model's experts, and the strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from accelerate import PartialState
from peft import LoraConfig, PeftConfig
from torch import Tensor, nn
from torch import distributed as dist

from ..errors import InputError
from ..layers.expert_group import SINGLE_RANK, ExpertGroup, LocalExperts, T
from ..layers.experts import expert_count, expert_group_of, experts_modules, weight_names
from ..layers.lora import ParamWrapper, expert_shards, use_our_lora
from ..layers.parameter_ref import ParameterRef
from ..layers.quantized_tensor import QuantizedTensor, select_experts, stack_weights
from ..log import log_once
from ..platforms.device import default_device, is_distributed_launch
from .collectives import all_gather, reduce_scatter
from .strategy import Gradients, ShardedStrategy, ShardSpec, check_shardable, refuse_partial_saves

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

# Dispatch and combine


class ExpertParallelGroup(ExpertGroup):
    """`size` consecutive ranks that shard the experts.

    Attributes:
        ep_group: These ranks' process group.
        replica_group: This rank, and those of the other groups that have the same experts.
    """

    def __init__(self, size: int, device: torch.device, timeout: timedelta | None = None) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        self.size = size
        self.rank = dist.get_rank() % size
        self.device = device
        self.ep_group, _ = dist.new_subgroups(size, timeout=timeout)
        # transformers' all-to-all wants a tensor-parallel mesh too, which here is this rank alone.
        tp_group, _ = dist.new_subgroups(1, timeout=timeout)
        replica_ranks = [list(range(rank, dist.get_world_size(), size)) for rank in range(size)]
        self.replica_group, _ = dist.new_subgroups_by_enumeration(replica_ranks, timeout=timeout)
        self.ep_mesh = DeviceMesh.from_group(self.ep_group, device.type)
        self.tp_mesh = DeviceMesh.from_group(tp_group, device.type)
        self.capturable = "nccl" in dist.get_backend(self.ep_group)

    def all_reduce_max(self, value: int) -> int:
        tensor = torch.tensor([value], device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.ep_group)
        return int(tensor)

    def all_gather_list(self, items: list[T]) -> list[T]:
        by_rank: list[list[T]] = [[] for _ in range(self.size)]
        dist.all_gather_object(by_rank, items, self.ep_group)
        return [item for rank_items in by_rank for item in rank_items]

    def dispatch(
        self, experts: LocalExperts, num_local: int, x: Tensor, expert_ids: Tensor, weights: Tensor, is_decode: bool
    ) -> Tensor:
        if is_decode:
            return self._all_gather_reduce_scatter(experts, num_local, x, expert_ids, weights)
        from transformers.distributed.expert_parallel import AllToAllEP

        all_to_all = AllToAllEP(SimpleNamespace(forward=experts, num_experts=num_local), self.ep_mesh, self.tp_mesh)
        return all_to_all(x, expert_ids, weights).to(x.dtype)

    def _all_gather_reduce_scatter(
        self, experts: LocalExperts, num_local: int, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Run the local experts on every rank's tokens. The shapes are static, so a CUDA graph can capture it."""
        tensors = x, expert_ids, weights
        # As bytes, the three travel in one collective.
        as_bytes = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
        widths = [tensor.shape[1] for tensor in as_bytes]
        gathered = all_gather(torch.cat(as_bytes, 1), self.ep_group).flatten(0, 1)
        all_x, all_ids, all_weights = (
            columns.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
            for columns, tensor in zip(gathered.split(widths, 1), tensors, strict=True)
        )
        # Another rank's expert gets the id `num_local`, which is skipped.
        local_ids = torch.where(all_ids // num_local == self.rank, all_ids % num_local, num_local)
        return reduce_scatter(experts(all_x, local_ids, all_weights).float(), self.ep_group).to(x.dtype)


@contextmanager
def launch_wide_expert_group() -> Iterator[ExpertGroup]:
    """Make one group of all the ranks that the launcher started, for a command that has no trainer."""
    if not is_distributed_launch():
        yield SINGLE_RANK
        return
    state = PartialState(cpu=default_device().type == "cpu")
    yield ExpertParallelGroup(state.num_processes, state.device)
    state.destroy_process_group()


# Sharding a model


def check_divisible(model: nn.Module, size: int) -> None:
    """Raise InputError unless the model's experts shard evenly over `size` ranks. It may be on the meta device."""
    modules = [module for _, module in experts_modules(model)]
    if not modules:
        raise InputError(f"{type(model).__name__} has no experts in transformers' registry, so none can be sharded.")
    for module in modules:
        num_experts = expert_count(module)
        if num_experts % size:
            divisors = ", ".join(str(number) for number in range(1, num_experts + 1) if num_experts % number == 0)
            raise InputError(f"{num_experts} experts cannot be sharded over {size} ranks. They can over {divisors}.")
        if module.has_post_expert_norm:
            raise InputError(f"{type(module).__name__} has a norm for each expert, so it cannot be sharded.")


def shard_experts(model: nn.Module, expert_group: ExpertGroup, counts: list[int], from_checkpoint: bool) -> None:
    """Leave the model with only this rank's experts and their adapters. `counts` has each layer's global count."""
    for (path, module), num_experts in zip(experts_modules(model), counts, strict=True):
        local_experts = expert_group.local_experts(num_experts)
        matrices = weight_names(module)
        biases = [f"{name}_bias" for name in matrices] if module.has_bias else []
        for name in (*matrices, *biases):
            if len(getattr(module, name)) != num_experts:
                continue  # It was sharded as it loaded.
            if from_checkpoint and name in matrices:
                log_once(f"Every rank reads all the experts before it shards them: transformers rearranges {name}.")
            _shard_parameter(ParameterRef.of(model, f"{path}.{name}"), local_experts)
        module.expert_group = expert_group
    use_our_lora(model)
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            module.num_experts //= expert_group.size
            for adapter in module.lora_A:
                module.shard_adapter(adapter)


def _shard_parameter(parameter: ParameterRef, local_experts: slice) -> None:
    """Replace a parameter by a copy of its local experts, so that the full one is freed."""
    full = getattr(parameter.module, parameter.attribute)
    if isinstance(full, QuantizedTensor):
        local = parameter.for_experts(local_experts)
        stored = stack_weights([select_experts(full.stored, local_experts)], local.shape[0], full.device)
        local.set_quantized(stored, full.fp8_activations)
    else:
        values = full.detach()[local_experts].clone()
        setattr(parameter.module, parameter.attribute, nn.Parameter(values, requires_grad=False))


def register_sharded_lora(config: PeftConfig, model: nn.Module) -> None:
    """Have PEFT build our `ParamWrapper`, which shards a new adapter as the experts are sharded."""
    if isinstance(config, LoraConfig) and expert_group_of(model).size > 1:
        config._register_custom_module({type(module): ParamWrapper for _, module in experts_modules(model)})


# Training


class ExpertParallel(ShardedStrategy):
    """The experts and their adapters are sharded over each group of `expert_parallel_size` ranks.

    The dense layers are replicated, and DDP averages their adapters' gradients.
    """

    expert_group: ExpertParallelGroup

    def __init__(self, args: "TrainingArguments", expert_group: ExpertParallelGroup) -> None:
        super().__init__(args)
        self.expert_group = expert_group
        self.group = expert_group.ep_group

    @classmethod
    def if_requested(cls, trainer_kwargs: dict[str, Any]) -> "ExpertParallel | None":
        """Return the strategy if a trainer's arguments ask for it. What it cannot honor is refused."""
        args = trainer_kwargs["args"]
        model = trainer_kwargs["model"]
        size = getattr(args, "expert_parallel_size", 1)
        current_group = expert_group_of(model) if isinstance(model, nn.Module) else SINGLE_RANK
        if current_group.size not in (1, size):
            raise InputError(
                f"This model's experts are already sharded over {current_group.size} ranks. Set"
                f" expert_parallel_size={current_group.size}."
            )
        if size < 1 or args.world_size % size:
            raise InputError(
                f"expert_parallel_size={size} must divide the world size, which is {args.world_size}. Start the run"
                " with `accelerate launch --multi_gpu --num_processes N`."
            )
        if size == 1:
            return None
        check_shardable(trainer_kwargs, "expert_parallel_size")
        if isinstance(current_group, ExpertParallelGroup) and current_group.size == size:
            return cls(args, current_group)
        return cls(args, ExpertParallelGroup(size, args.device, timedelta(seconds=args.ddp_timeout)))

    def prepare(self, trainer: "Trainer", by_name: bool) -> None:
        super().prepare(trainer, by_name)
        model = trainer.model
        sharded_names = _sharded_parameter_names(model)
        model._ddp_params_and_buffers_to_ignore += sharded_names
        _check_trainable(model, set(sharded_names))
        refuse_partial_saves(model)

    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        return {**expert_shards(model)}

    def reduce_gradients(self, model: nn.Module) -> Gradients:
        specs = expert_shards(model)
        gradients = Gradients(sharded=[], replicated=[])
        for weight in model.parameters():
            if weight.grad is None:
                continue
            if weight not in specs:
                gradients.replicated.append(weight.grad)
                continue
            # An expert's gradient is the sum over its group's ranks. DDP's rule is the mean over all ranks.
            if self.args.world_size > self.expert_group.size:
                dist.all_reduce(weight.grad, group=self.expert_group.replica_group)
            gradients.sharded.append(weight.grad.div_(self.args.world_size))
        return gradients


def _sharded_parameter_names(model: nn.Module) -> list[str]:
    """Return the names of the parameters that differ from rank to rank: the experts' and their adapters'."""
    sharded = set(expert_shards(model))
    for _, module in experts_modules(model):
        if "expert_group" in vars(module):
            sharded.update(module.parameters())
    return [name for name, weight in model.named_parameters() if weight in sharded]


def _check_trainable(model: nn.Module, sharded_names: set[str]) -> None:
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    adapters = expert_shards(model)
    for name, weight in trainable.items():
        if name in sharded_names and weight not in adapters:
            raise InputError(
                f"With expert_parallel_size, the experts train only through LoRA, and {name} is trainable."
            )
    if trainable.keys() <= sharded_names:
        raise InputError("With expert_parallel_size, DDP needs a dense layer to train too. Add to `target_modules`.")
