"""How a model is spread over the processes, as far as a trainer must know: gradients, saves and optimizer state.

What is saved is whole, as one process would have saved it, so any number of processes can resume it under any strategy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from ..errors import InputError
from ..layers.expert_group import SINGLE_RANK, ExpertGroup
from ..layers.quantized_tensor import QuantizedTensor
from .collectives import all_gather

# These keep one value for each weight, so their state is sharded as the adapter is.
SHARDABLE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


class ParallelStrategy:
    """One process, or DDP. Every process holds the whole model, and transformers' own methods serve."""

    expert_group: ExpertGroup = SINGLE_RANK  # The expert-parallel group.
    defers_layers = False  # Whether the decoder layers are left unread until `prepare`.

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args

    def prepare(self, trainer: Trainer, by_name: bool) -> None:
        """Get the trainer's model ready, once it has its adapter. `by_name` says that it was read from a checkpoint."""
        if dist.is_available() and dist.is_initialized():
            # DDP would start by broadcasting these, though every process has read the same checkpoint.
            trainer.model._ddp_params_and_buffers_to_ignore = [
                name
                for name, weight in trainer.model.named_parameters()
                if isinstance(weight, QuantizedTensor) or (by_name and not weight.requires_grad)
            ]

    def autocast(self) -> AbstractContextManager[Any] | None:
        """Return the context for a forward, if transformers' own does not serve."""
        return None


class ShardSpec(Protocol):
    """How one weight is divided among the processes."""

    def shard(self, whole: Tensor) -> Tensor: ...

    def merge(self, pieces: Tensor) -> Tensor: ...


class ShardedStrategy(ParallelStrategy, ABC):
    """Each process of `group` holds a shard of the adapter. Every method is a collective call."""

    group: dist.ProcessGroup

    @abstractmethod
    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        """Return the trained weights of which this process holds a shard."""

    @abstractmethod
    def reduce_gradients(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        """Average the gradients over all processes. Return those of the shards, and those that every process has."""

    def local_tensor(self, shard: Tensor) -> Tensor:
        """Return a shard as a plain tensor, of the same shape in every process."""
        return shard

    @torch.no_grad()
    def clip_gradients(self, model: nn.Module) -> Tensor:
        """Average the gradients and clip them to `max_grad_norm`. Return the whole adapter's norm before clipping."""
        sharded, replicated = self.reduce_gradients(model)
        sharded_norm = get_total_norm(sharded).to(self.args.device, torch.float32)
        replicated_norm = get_total_norm(replicated).to(self.args.device, torch.float32)
        norm = torch.cat([all_gather(sharded_norm, self.group), replicated_norm[None]]).norm()
        if self.args.max_grad_norm > 0:
            torch._foreach_mul_(sharded + replicated, (self.args.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Return the model's state dict with the whole adapter. Only the processes that write get its tensors."""
        specs = self.shard_specs(model)
        state = model.state_dict()
        for name, weight in model.named_parameters():
            if weight in specs:
                state[name] = self._gather(specs[weight], weight.detach())
        return state

    def full_optimizer_state(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state dict for the whole adapter."""
        return self._map_optimizer_state(model, optimizer, optimizer.state_dict(), self._gather)

    def load_optimizer_state(self, model: nn.Module, optimizer: Optimizer, path: Path) -> None:
        """Load this process's shards from a file with the state of the whole adapter."""
        whole = torch.load(path, "cpu", weights_only=True, mmap=True)
        optimizer.load_state_dict(
            self._map_optimizer_state(model, optimizer, whole, lambda spec, full: spec.shard(full))
        )

    def _gather(self, spec: ShardSpec, shard: Tensor) -> Tensor | None:
        pieces = all_gather(self.local_tensor(shard), self.group)
        return spec.merge(pieces).cpu() if self.args.should_save else None

    def _map_optimizer_state(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state_dict: dict[str, Any],
        change: Callable[[ShardSpec, Tensor], Tensor | None],
    ) -> dict[str, Any]:
        """Return `state_dict` with `change` applied to each tensor that belongs to a sharded weight."""
        specs = self.shard_specs(model)
        state = dict(state_dict["state"])
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            if weight in specs and index in state:
                state[index] = {
                    key: change(specs[weight], value) if getattr(value, "ndim", 0) else value
                    for key, value in state[index].items()
                }
        return {**state_dict, "state": state}


def check_shardable(given: dict[str, Any], mode: str) -> None:
    """Raise InputError for what a sharded adapter cannot train with. `given` are a trainer's arguments."""
    args = given["args"]
    if given["peft_config"] is None and not hasattr(given["model"], "peft_config"):
        raise InputError(f"With {mode}, only adapters train. Set `peft_config` or `use_peft`.")
    if args.fp16:
        raise InputError(f"`fp16` does not work with {mode}: the loss scales would drift apart. Use bf16.")
    if args.optim not in SHARDABLE_OPTIMIZERS or any(given["optimizers"]) or given.get("optimizer_cls_and_kwargs"):
        raise InputError(f"With {mode}, choose the optimizer by `optim`: {', '.join(SHARDABLE_OPTIMIZERS)}.")
