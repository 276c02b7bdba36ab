"""What a trainer must know of how its model is spread over the ranks: gradients, saves and optimizer state.

Checkpoints hold full state dicts, as one rank would have saved them, so they resume at any world size and under any
strategy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from transformers import PreTrainedModel

from ..errors import InputError
from ..layers.expert_group import SINGLE_RANK, ExpertGroup
from ..layers.quantized_tensor import QuantizedTensor
from .collectives import all_gather

if TYPE_CHECKING:  # Loading a model imports this module, and needs no trainer.
    from transformers import Trainer, TrainingArguments

# Their state is elementwise, so it is sharded as the adapter is.
SHARDABLE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
CLIP_EPSILON = 1e-6  # That of torch's `clip_grad_norm_`, so that every strategy clips alike.


class ParallelStrategy:
    """One rank, or DDP. The model is replicated, and transformers' own methods serve.

    Attributes:
        expert_group: The ranks that shard the experts.
        defers_layers: Whether the decoder layers are left unread until `prepare`.
    """

    expert_group: ExpertGroup = SINGLE_RANK
    defers_layers = False

    def __init__(self, args: "TrainingArguments") -> None:
        self.args = args

    def prepare(self, trainer: "Trainer", by_name: bool) -> None:
        """Parallelize the trainer's model, which has its adapter. `by_name` says that it was read from a checkpoint."""
        if dist.is_available() and dist.is_initialized():
            # DDP would start by broadcasting these, though every rank has read the same checkpoint.
            trainer.model._ddp_params_and_buffers_to_ignore = [
                name
                for name, weight in trainer.model.named_parameters()
                if isinstance(weight, QuantizedTensor) or (by_name and not weight.requires_grad)
            ]

    def autocast(self) -> AbstractContextManager[None] | None:
        """Return the context for a forward, if transformers' own does not serve."""
        return None


class ShardSpec(Protocol):
    """How one weight is sharded over the ranks."""

    def shard(self, full: Tensor) -> Tensor:
        """Return this rank's shard of the full tensor."""

    def merge(self, shards: Tensor) -> Tensor:
        """Return the full tensor, from every rank's shard as [ranks, ...]."""


class Gradients(NamedTuple):
    """A rank's gradients: those of its shards, and those that are the same on every rank."""

    sharded: list[Tensor]
    replicated: list[Tensor]


class ShardedStrategy(ParallelStrategy, ABC):
    """Each rank of `group` has a shard of the adapter. Every rank must make every call."""

    group: dist.ProcessGroup

    @abstractmethod
    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        """Return the spec of each sharded adapter weight."""

    @abstractmethod
    def reduce_gradients(self, model: nn.Module) -> Gradients:
        """Average the gradients over all ranks, and return them."""

    def local_tensor(self, shard: Tensor) -> Tensor:
        """Return a shard as a plain tensor, of the same shape on every rank."""
        return shard

    @torch.no_grad()
    def clip_gradients(self, model: nn.Module) -> Tensor:
        """Average the gradients and clip them to `max_grad_norm`. Return their global norm before clipping."""
        sharded, replicated = self.reduce_gradients(model)
        sharded_norm = get_total_norm(sharded).to(self.args.device, torch.float32)
        replicated_norm = get_total_norm(replicated).to(self.args.device, torch.float32)
        norm = torch.cat([all_gather(sharded_norm, self.group), replicated_norm[None]]).norm()
        if self.args.max_grad_norm > 0:
            scale = (self.args.max_grad_norm / (norm + CLIP_EPSILON)).clamp(max=1)
            torch._foreach_mul_(sharded + replicated, scale)
        return norm

    def full_state_dict(self, model: nn.Module) -> dict[str, Tensor]:
        """Return the model's state dict with the full adapter. Only the ranks that save get its tensors."""
        specs = self.shard_specs(model)
        state = model.state_dict()
        for name, weight in model.named_parameters():
            if weight in specs:
                state[name] = self._gather_full(specs[weight], weight.detach())
        return state

    def full_optimizer_state(self, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state dict for the full adapter."""
        return self._map_optimizer_state(model, optimizer, optimizer.state_dict(), self._gather_full)

    def load_optimizer_state(self, model: nn.Module, optimizer: Optimizer, path: Path) -> None:
        """Load this rank's shards from a file with the optimizer state of the full adapter."""
        full_state = torch.load(path, "cpu", weights_only=True, mmap=True)
        local_state = self._map_optimizer_state(model, optimizer, full_state, lambda spec, full: spec.shard(full))
        optimizer.load_state_dict(local_state)

    def _gather_full(self, spec: ShardSpec, shard: Tensor) -> Tensor | None:
        shards = all_gather(self.local_tensor(shard), self.group)
        return spec.merge(shards).cpu() if self.args.should_save else None

    def _map_optimizer_state(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state_dict: dict[str, Any],
        transform: Callable[[ShardSpec, Tensor], Tensor | None],
    ) -> dict[str, Any]:
        """Return `state_dict` with `transform` applied to each elementwise state of a sharded weight."""
        specs = self.shard_specs(model)
        state = dict(state_dict["state"])
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for index, weight in enumerate(weights):
            if weight in specs and index in state:
                state[index] = {
                    key: transform(specs[weight], value) if isinstance(value, Tensor) and value.ndim > 0 else value
                    for key, value in state[index].items()
                }
        return {**state_dict, "state": state}


def check_shardable(trainer_kwargs: dict[str, Any], mode: str) -> None:
    """Raise InputError for a trainer's arguments that a sharded adapter cannot train with."""
    args = trainer_kwargs["args"]
    if trainer_kwargs["peft_config"] is None and not hasattr(trainer_kwargs["model"], "peft_config"):
        raise InputError(f"With {mode}, only adapters train. Set `peft_config` or `use_peft`.")
    if args.fp16:
        raise InputError(f"`fp16` does not work with {mode}: the loss scales would drift apart. Use bf16.")
    has_custom_optimizer = any(trainer_kwargs["optimizers"]) or trainer_kwargs.get("optimizer_cls_and_kwargs")
    if has_custom_optimizer or args.optim not in SHARDABLE_OPTIMIZERS:
        raise InputError(f"With {mode}, choose the optimizer by `optim`: {', '.join(SHARDABLE_OPTIMIZERS)}.")


def refuse_partial_saves(model: PeftModel) -> None:
    """Make `save_pretrained` raise unless it is given a state dict, since it would save only this rank's shards."""
    for owner in (model, model.get_base_model()):
        owner.save_pretrained = partial(_save_full_state_dict, owner)


def _save_full_state_dict(
    model: PeftModel | PreTrainedModel, *args: Any, state_dict: dict[str, Tensor] | None = None, **kwargs: Any
) -> Any:
    if state_dict is None:
        raise InputError("This rank has only a shard of the model. Call `trainer.save_model()` on every rank.")
    return type(model).save_pretrained(model, *args, state_dict=state_dict, **kwargs)
