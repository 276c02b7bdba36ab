"""Training under FSDP2. accelerate launches and configures it, and the model is sharded here as it loads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig
from torch import Tensor, nn
from torch import distributed as dist
from transformers import Trainer

from ..errors import InputError
from ..platforms.device import fsdp_launch, read_weights_in_every_process
from .collectives import all_gather
from .fsdp_layers import sharded_layers
from .fsdp_shard import is_sharded, shard
from .shard_experts import refuse_partial_saves
from .strategy import ShardedStrategy, ShardSpec, check_shardable

HOW_TO_LAUNCH = "Start it on GPUs, with `accelerate launch --use_fsdp --fsdp_version 2 --num_processes N`."


def _wants_fsdp(given: dict[str, Any]) -> bool:
    """Return whether a trainer's arguments or the launch ask for FSDP, and check its settings if so."""
    args, model = given["args"], given["model"]
    settings = args.fsdp_plugin_args
    version = settings["fsdp_version"] if settings else fsdp_launch()
    if isinstance(model, torch.nn.Module) and sharded_layers(model):
        raise InputError("This model is already sharded by another trainer. Load it again, with the saved adapter.")
    if not (version or args.fsdp):
        return False
    if version != 2:
        raise InputError("`fsdp` must be version 2. Set fsdp_version to 2 in the launch, or `version` in fsdp_config.")
    if getattr(args, "expert_parallel_size", 1) != 1:
        raise InputError("FSDP and expert_parallel_size do not work together. Leave one of them out.")
    check_shardable(given, "FSDP")
    _check_adapter(given["peft_config"], by_name=not isinstance(model, torch.nn.Module))
    if not dist.is_initialized():
        raise InputError(f"`fsdp` is asked for, and the launch gave one process with no process group. {HOW_TO_LAUNCH}")
    if settings:
        settings["cpu_ram_efficient_loading"] = False
    read_weights_in_every_process()
    _check_settings(args)
    return True


def _check_adapter(config: Any, by_name: bool) -> None:
    """The adapter is made before the weights are read."""
    if not isinstance(config, LoraConfig):
        if by_name:
            raise InputError(f"With FSDP, a {type(config).__name__} needs a loaded model, not its name. Or use LoRA.")
        return
    plain = config.init_lora_weights in (True, False, "gaussian")
    if by_name and (config.use_dora or not plain):
        option = "use_dora" if config.use_dora else "init_lora_weights"
        raise InputError(
            f"`{option}` reads the whole model, which FSDP never holds. Pass a loaded model, not its name."
        )


def _check_settings(args: Any) -> None:
    from accelerate import FullyShardedDataParallelPlugin
    from torch.distributed.fsdp import CPUOffloadPolicy

    plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args or {})
    offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy)
    refused = {
        "FSDP's offload_params is not supported. Use more processes, or weight_format.": offloads,
        "FSDP's ignored_modules is not supported.": plugin.ignored_modules,
        "FSDP's own activation checkpointing would recompute a layer with other routing. Turn it off, and set the"
        " trainer's `activation_checkpointing`.": plugin.activation_checkpointing,
        "With reshard_after_forward off, every process would hold the whole model. Launch without FSDP for that.": (
            not plugin.reshard_after_forward
        ),
        "`bf16_full_eval` and `fp16_full_eval` would cast the shards, so they do not work with FSDP.": (
            args.bf16_full_eval or args.fp16_full_eval
        ),
    }
    if message := next((message for message, present in refused.items() if present), None):
        raise InputError(message)


@dataclass(frozen=True)
class RowShard:
    """The part of `weight` that FSDP leaves here: an equal run of rows, which is short or empty at the end."""

    weight: Any

    def shard(self, whole: Tensor) -> Tensor:
        weight, count = self.weight, -(-len(self.weight) // dist.get_world_size())
        own = whole[dist.get_rank() * count :][:count].to(weight.device, copy=True)
        stride = whole.contiguous().stride()
        return type(weight).from_local(own, weight.device_mesh, weight.placements, shape=whole.shape, stride=stride)

    def merge(self, pieces: Tensor) -> Tensor:
        return pieces.flatten(0, 1)[: len(self.weight)].clone()


def _padded(tensor: Any) -> Tensor:
    """This process's rows, and zeros up to the number that the first process has."""
    own = tensor.to_local()
    return torch.cat([own, own.new_zeros(-(-len(tensor) // dist.get_world_size()) - len(own), *own.shape[1:])])


@contextmanager
def unsharded_adapter(model: Any, wanted: bool) -> Iterator[None]:
    """Every process enters this. Where it is `wanted`, whole LoRA factors on the host stand in for sharded ones."""
    with ExitStack() as stack:
        for name, weight in list(model.named_parameters()):
            if ".lora_" in name and is_sharded(weight):
                pieces, (path, _, key) = all_gather(_padded(weight.detach()), dist.group.WORLD), name.rpartition(".")
                if wanted:
                    held = model.get_submodule(path)._parameters
                    stack.callback(held.update, {key: weight})
                    held[key] = RowShard(weight).merge(pieces).cpu()
        yield


class FSDP2(ShardedStrategy):
    """The decoder layers' frozen matrices and LoRA factors are sharded by rows over all the processes."""

    defers_layers = True
    _accelerator: Accelerator

    @classmethod
    def if_requested(cls, given: dict[str, Any]) -> "FSDP2 | None":
        """Return the strategy if a trainer's arguments or the launch ask for it. What it cannot honor is refused."""
        return cls(given["args"]) if _wants_fsdp(given) else None

    def prepare(self, trainer: Trainer, by_name: bool) -> None:
        accelerator = trainer.accelerator
        if not accelerator.is_fsdp2:
            mode = accelerator.distributed_type.value
            raise InputError(f"`fsdp` is asked for, and accelerate would run {mode} in its place. {HOW_TO_LAUNCH}")
        if accelerator.parallelism_config:
            raise InputError("`parallelism_config` is not supported. FSDP shards over all the processes.")
        assert dist.group.WORLD is not None
        self.group = dist.group.WORLD
        self._accelerator = accelerator
        shard(trainer.model, self.args.device)
        accelerator.state.fsdp_plugin.auto_wrap_policy = None  # It would look for classes that FSDP has renamed.
        for weight in _trained_whole(trainer.model):
            dist.broadcast(weight.data, 0)
        trainer.model.register_load_state_dict_pre_hook(_keep_own_rows)
        refuse_partial_saves(trainer.model)
        # transformers would gather the base to save an adapter, or save nothing, and write checkpoints in a layout
        # that only FSDP reads.
        trainer.is_fsdp_enabled = False

    def autocast(self) -> AbstractContextManager[Any]:
        # accelerate would have FSDP cast the weights instead, which would round the adapter and ruin the codes.
        return self._accelerator.autocast()

    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        named = model.named_parameters()
        return {weight: RowShard(weight) for name, weight in named if ".lora_" in name and is_sharded(weight)}

    def local_tensor(self, shard: Tensor) -> Tensor:
        return _padded(shard)

    def reduce_gradients(self, model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        # FSDP has averaged the shards' gradients, and leaves the other weights alone.
        replicated = []
        for weight in _trained_whole(model):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad)
            replicated.append(weight.grad.div_(self.args.world_size))
        gradients: list[Any] = [weight.grad for weight in self.shard_specs(model) if weight.grad is not None]
        return [gradient.to_local() for gradient in gradients], replicated


def _trained_whole(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad and not is_sharded(weight)]


def _keep_own_rows(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, weight in model.named_parameters(prefix.rstrip(".")):
        if name in state and is_sharded(weight) and not is_sharded(state[name]) and state[name].shape == weight.shape:
            state[name] = RowShard(weight).shard(state[name])
