"""FSDP2: sharding the decoder layers as they load, unsharding them for rollouts, and the strategy.

accelerate launches and configures FSDP, and `apply_fsdp` takes the place of its wrapping. `torch.distributed.fsdp` and
DTensor are imported where they are used, since some builds of torch lack them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from peft import LoraConfig, PeftConfig, PeftModel
from torch import Tensor, nn
from torch import distributed as dist
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import InputError
from ..kernels.int_math import cdiv
from ..layers.overrides import HFModule
from ..layers.quantized_tensor import QuantizedTensor
from ..platforms.device import disable_fsdp_ram_efficient_loading, launch_fsdp_version
from ..platforms.memory import free_memory
from .collectives import all_gather
from .strategy import Gradients, ShardedStrategy, ShardSpec, check_shardable, refuse_partial_saves

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor
    from transformers import Trainer, TrainingArguments

# A model's attribute, with (module, function) pairs. Each function reads one weight of its module from the checkpoint.
DEFERRED_READS = "_unread_weights"
FLAT_PARAMETER = "quantized_data"
ALIGNMENT_BYTES = 256  # As `cudaMalloc` aligns, so that the kernels take a view as they take an allocation.
HOW_TO_LAUNCH = "Start it on GPUs, with `accelerate launch --use_fsdp --fsdp_version 2 --num_processes N`."

# Quantized weights


class _Region(NamedTuple):
    """Where one tensor lies in a flat buffer of bytes."""

    span: slice
    dtype: torch.dtype
    shape: torch.Size

    def view_of(self, flat: Tensor) -> Tensor:
        return flat[self.span].view(self.dtype).view(self.shape)


class FlatQuantizedWeights:
    """A layer's quantized data and scales, moved into one flat parameter that FSDP shards like any other.

    `bind` makes the quantized weights views of the unsharded parameter. The views stay valid from one all-gather to
    the next, since FSDP frees and refills one storage.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.regions: dict[QuantizedTensor, dict[str, _Region]] = {}
        self.bound_parameter: Tensor | None = None
        weights: list[QuantizedTensor] = [
            weight for weight in layer.parameters() if isinstance(weight, QuantizedTensor)
        ]
        if not weights:
            return
        offset = 0
        for weight in weights:
            self.regions[weight] = {}
            for name, tensor in weight.stored.tensors().items():
                self.regions[weight][name] = _Region(slice(offset, offset + tensor.nbytes), tensor.dtype, tensor.shape)
                offset += cdiv(tensor.nbytes, ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        flat = torch.zeros(offset, dtype=torch.uint8, device=weights[0].device)
        for weight, regions in self.regions.items():
            for name, region in regions.items():
                region.view_of(flat).copy_(getattr(weight.stored, name))
            weight.set_stored(weight.stored.map(lambda _: flat.new_empty(0)))
        # torch 2.11 shards floats only. fp32 is the one type that no copy converts, so every bit arrives.
        layer.register_parameter(FLAT_PARAMETER, nn.Parameter(flat.view(torch.float32), requires_grad=False))

    def bind(self, layer: nn.Module, *_: object) -> None:
        """Point the quantized weights at the flat parameter. It is a forward pre-hook, after FSDP's all-gather."""
        if not self.regions:
            return
        parameter = layer.get_parameter(FLAT_PARAMETER)
        if parameter is self.bound_parameter:
            return
        self.bound_parameter = parameter
        flat = parameter.detach().view(torch.uint8)
        for weight, regions in self.regions.items():
            views = {name: region.view_of(flat) for name, region in regions.items()}
            weight.set_stored(replace(weight.stored, **views))  # type: ignore[arg-type]


# Sharding


@dataclass(eq=False)
class FSDPUnitState:
    """What a sharded layer keeps in its `fsdp_unit` attribute.

    Attributes:
        pre_hook_id, post_hook_id: The keys of FSDP's two forward hooks.
        stays_unsharded: Whether the layer is inside `unsharded`.
    """

    quantized_weights: FlatQuantizedWeights
    pre_hook_id: int
    post_hook_id: int
    unsharded_bytes: int
    stays_unsharded: bool = False


def fsdp_units(model: PreTrainedModel) -> list[nn.Module]:
    """Return the decoder layers. Every forward runs each once, as FSDP needs, which is not so for a vision tower's."""
    layers = []
    nested: set[nn.Module] = set()
    for module in model.get_decoder().modules():
        is_no_split = type(module).__name__ in (model._no_split_modules or ())
        if module not in nested and (is_no_split or isinstance(module, GradientCheckpointingLayer)):
            layers.append(module)
            nested.update(module.modules())
    if not layers:
        raise InputError(f"{type(model).__name__} does not name its decoder layers, so FSDP cannot shard them.")
    return layers


def apply_fsdp(model: PeftModel, device: torch.device) -> None:
    """Shard the decoder layers' frozen matrices and LoRA weights, each layer as soon as it is read.

    Everything else is replicated on `device`.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    base = model.get_base_model()
    deferred_reads = vars(base).pop(DEFERRED_READS, [])
    outside_layers = set(model.modules())
    for layer in fsdp_units(base):
        submodules = set(layer.modules())
        outside_layers -= submodules
        for module, read in deferred_reads:
            if module in submodules:
                read()
        _shard_layer(layer.to(device), mesh)
    for module in outside_layers:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
    replicated = {weight for weight in model.parameters() if not is_sharded(weight)}
    # accelerate leaves a model alone if its root is already FSDP's.
    fully_shard(model, mesh=mesh, ignored_params=replicated)


def _shard_layer(layer: HFModule, mesh: "DeviceMesh") -> None:
    from torch.distributed.fsdp import fully_shard

    for name, weight in layer.named_parameters():
        if isinstance(weight, QuantizedTensor) and weight.is_placeholder:
            raise InputError(f"The adapter copies {name} before FSDP has read it. Pass a loaded model, not its name.")
    ignored = {weight for name, weight in layer.named_parameters() if _is_ignored(f".{name}", weight)}
    quantized_weights = FlatQuantizedWeights(layer)
    unsharded_bytes = sum(weight.nbytes for weight in layer.parameters() if weight not in ignored)
    earlier_hook_ids = {*layer._forward_pre_hooks, *layer._forward_hooks}
    fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
    (pre_hook_id,) = layer._forward_pre_hooks.keys() - earlier_hook_ids
    (post_hook_id,) = layer._forward_hooks.keys() - earlier_hook_ids
    layer.register_forward_pre_hook(quantized_weights.bind)
    layer.fsdp_unit = FSDPUnitState(quantized_weights, pre_hook_id, post_hook_id, unsharded_bytes)


def _is_ignored(name: str, weight: Tensor) -> bool:
    """Return whether FSDP leaves a layer's weight alone. It wants all trainable ones in one dtype, so only LoRA's."""
    if ".lora_" in name:
        return False
    # A quantized weight is sharded through the flat parameter.
    return isinstance(weight, QuantizedTensor) or weight.requires_grad or weight.ndim < 2 or ".modules_to_save." in name


def is_sharded(weight: Tensor) -> TypeGuard["DTensor"]:
    """Return whether a weight is one of FSDP's shards."""
    from torch.distributed.tensor import DTensor

    return isinstance(weight, DTensor)


def sharded_layers(model: nn.Module) -> list[HFModule]:
    """Return the layers that FSDP has sharded. They have their full weights only inside their own `__call__`."""
    return [module for module in model.modules() if isinstance(vars(module).get("fsdp_unit"), FSDPUnitState)]


@dataclass(frozen=True)
class RowShard:
    """FSDP's placement of `weight`, `Shard(0)`: equal chunks of rows, of which the last are short or empty."""

    weight: "DTensor"

    def shard(self, full: Tensor) -> Tensor:
        weight = self.weight
        chunk_rows = _chunk_rows(weight)
        start = dist.get_rank() * chunk_rows
        local = full[start : start + chunk_rows].to(weight.device, copy=True)
        stride = full.contiguous().stride()
        return type(weight).from_local(local, weight.device_mesh, weight.placements, shape=full.shape, stride=stride)

    def merge(self, shards: Tensor) -> Tensor:
        return shards.flatten(0, 1)[: len(self.weight)].clone()


def _chunk_rows(tensor: Tensor) -> int:
    return cdiv(len(tensor), dist.get_world_size())


def _padded_shard(tensor: Tensor) -> Tensor:
    """Return a DTensor's local shard, padded with zeros to the size of rank 0's."""
    assert is_sharded(tensor)
    local = tensor.to_local()
    return torch.cat([local, local.new_zeros(_chunk_rows(tensor) - len(local), *local.shape[1:])])


# Unsharding. Each context manager is a collective, and does nothing to a model that is not under FSDP.


@contextmanager
def unsharded(model: PreTrainedModel | PeftModel) -> Iterator[None]:
    """Keep every layer unsharded, so that each rank can run forwards without the others."""
    layers = _layers_to_unshard(model)
    if layers:
        _require_memory([layer.fsdp_unit.unsharded_bytes for layer in layers], model.device)
    with _fsdp_hooks_replaced(layers, lambda *_: None, lambda *_: None), ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            for layer in layers:
                layer.unshard()
                layer.fsdp_unit.quantized_weights.bind(layer)
                layer.fsdp_unit.stays_unsharded = True
                stack.callback(setattr, layer.fsdp_unit, "stays_unsharded", False)
        yield


@contextmanager
def unsharded_per_layer(model: nn.Module) -> Iterator[None]:
    """Unshard each layer for its own forward only, without gradients. Every rank must run the same forwards.

    A forward may raise midway, which FSDP's own hooks would not recover from.
    """
    layers = _layers_to_unshard(model)
    with _fsdp_hooks_replaced(layers, lambda layer, *_: layer.unshard(), lambda layer, *_: layer.reshard()):
        yield


@contextmanager
def unsharded_adapter(model: nn.Module, on_this_rank: bool) -> Iterator[None]:
    """Replace the sharded LoRA weights by full ones on the host, where `on_this_rank` is true."""
    with ExitStack() as stack:
        for name, weight in list(model.named_parameters()):
            if ".lora_" not in name or not is_sharded(weight):
                continue
            shards = all_gather(_padded_shard(weight.detach()), dist.group.WORLD)
            if on_this_rank:
                path, _, attribute = name.rpartition(".")
                parameters: dict[str, Any] = model.get_submodule(path)._parameters
                stack.callback(parameters.update, {attribute: weight})
                parameters[attribute] = RowShard(weight).merge(shards).cpu()
        yield


def _layers_to_unshard(model: nn.Module) -> list[HFModule]:
    return [layer for layer in sharded_layers(model) if not layer.fsdp_unit.stays_unsharded]


@contextmanager
def _fsdp_hooks_replaced(
    layers: list[HFModule], pre_hook: Callable[..., None], post_hook: Callable[..., None]
) -> Iterator[None]:
    """Run other hooks in place of FSDP's, and reshard the layers at the end.

    FSDP's hooks must be entered from the root module, and fork streams that a CUDA graph cannot capture.
    """
    with ExitStack() as stack:
        for layer in layers:
            for hooks, hook_id, replacement in (
                (layer._forward_pre_hooks, layer.fsdp_unit.pre_hook_id, pre_hook),
                (layer._forward_hooks, layer.fsdp_unit.post_hook_id, post_hook),
            ):
                stack.callback(hooks.update, {hook_id: hooks[hook_id]})
                hooks[hook_id] = replacement
            stack.callback(layer.reshard)
        yield


def _require_memory(layer_bytes: list[int], device: torch.device) -> None:
    """Raise InputError on every rank unless each has the memory to unshard all the layers."""
    # A layer arrives in an all-gather buffer before it is copied to its parameters.
    needed = sum(layer_bytes) + max(layer_bytes)
    free = torch.tensor([free_memory(device)], device=device)
    dist.all_reduce(free, dist.ReduceOp.MIN)
    if needed > int(free):
        raise InputError(
            f"Under FSDP, a rollout all-gathers all the weights on each rank. That takes {needed / 2**30:.1f} GiB, and"
            f" {int(free) / 2**30:.1f} GiB is free. Launch without FSDP and set expert_parallel_size, which shards"
            " the experts in rollouts too, or roll out on a vLLM server."
        )


# Training


class FSDP2(ShardedStrategy):
    """The decoder layers' frozen matrices and LoRA weights are sharded along dimension 0 over all ranks."""

    defers_layers = True
    _accelerator: Accelerator

    @classmethod
    def if_requested(cls, trainer_kwargs: dict[str, Any]) -> "FSDP2 | None":
        """Return the strategy if a trainer's arguments or the launch ask for it. What it cannot honor is refused."""
        args = trainer_kwargs["args"]
        model = trainer_kwargs["model"]
        by_name = not isinstance(model, nn.Module)
        plugin_args = args.fsdp_plugin_args
        version = plugin_args["fsdp_version"] if plugin_args else launch_fsdp_version()
        if not by_name and sharded_layers(model):
            raise InputError("This model is already sharded by another trainer. Load it again, with the saved adapter.")
        if not (version or args.fsdp):
            return None
        if version != 2:
            raise InputError(
                "`fsdp` must be version 2. Set fsdp_version to 2 in the launch, or `version` in fsdp_config."
            )
        if getattr(args, "expert_parallel_size", 1) != 1:
            raise InputError("FSDP and expert_parallel_size do not work together. Leave one of them out.")
        check_shardable(trainer_kwargs, "FSDP")
        if by_name:
            _check_initializes_without_weights(trainer_kwargs["peft_config"])
        if not dist.is_initialized():
            raise InputError(
                f"`fsdp` is asked for, and the launch gave one process with no process group. {HOW_TO_LAUNCH}"
            )
        if plugin_args:
            plugin_args["cpu_ram_efficient_loading"] = False
        disable_fsdp_ram_efficient_loading()
        _check_plugin(args)
        return cls(args)

    def prepare(self, trainer: "Trainer", by_name: bool) -> None:
        accelerator = trainer.accelerator
        if not accelerator.is_fsdp2:
            mode = accelerator.distributed_type.value
            raise InputError(f"`fsdp` is asked for, and accelerate would run {mode} in its place. {HOW_TO_LAUNCH}")
        if accelerator.parallelism_config:
            raise InputError("`parallelism_config` is not supported. FSDP shards over all ranks.")
        assert dist.group.WORLD is not None
        self.group = dist.group.WORLD
        self._accelerator = accelerator
        apply_fsdp(trainer.model, self.args.device)
        accelerator.state.fsdp_plugin.auto_wrap_policy = None  # It would look for classes that FSDP has renamed.
        for weight in _replicated_trainable(trainer.model):
            dist.broadcast(weight.data, 0)
        trainer.model.register_load_state_dict_pre_hook(_shard_state_dict)
        refuse_partial_saves(trainer.model)
        # transformers would gather the base to save an adapter, or save nothing, and write checkpoints in a layout
        # that only FSDP reads.
        trainer.is_fsdp_enabled = False

    def autocast(self) -> AbstractContextManager[None]:
        # accelerate would have FSDP cast the weights instead, which rounds the adapter and corrupts quantized data.
        return self._accelerator.autocast()

    def shard_specs(self, model: nn.Module) -> dict[Tensor, ShardSpec]:
        named = model.named_parameters()
        return {weight: RowShard(weight) for name, weight in named if ".lora_" in name and is_sharded(weight)}

    def local_tensor(self, shard: Tensor) -> Tensor:
        return _padded_shard(shard)

    def reduce_gradients(self, model: nn.Module) -> Gradients:
        # FSDP has averaged the shards' gradients, and leaves the ignored weights alone.
        gradients = Gradients(sharded=[], replicated=[])
        for weight in _replicated_trainable(model):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad)
            gradients.replicated.append(weight.grad.div_(self.args.world_size))
        for weight in self.shard_specs(model):
            if weight.grad is not None:
                assert is_sharded(weight.grad)
                gradients.sharded.append(weight.grad.to_local())
        return gradients


def _check_initializes_without_weights(config: PeftConfig) -> None:
    """Refuse an adapter that needs the base's weights to initialize, since it is made before they are read."""
    if not isinstance(config, LoraConfig):
        raise InputError(f"With FSDP, a {type(config).__name__} needs a loaded model, not its name. Or use LoRA.")
    if config.use_dora or config.init_lora_weights not in (True, False, "gaussian"):
        option = "use_dora" if config.use_dora else "init_lora_weights"
        raise InputError(
            f"`{option}` reads the full model, which no rank has under FSDP. Pass a loaded model, not its name."
        )


def _check_plugin(args: "TrainingArguments") -> None:
    """Raise InputError for the settings of accelerate's FSDP plugin that `apply_fsdp` cannot honor."""
    from torch.distributed.fsdp import CPUOffloadPolicy

    plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args or {})
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise InputError("FSDP's offload_params is not supported. Use more ranks, or weight_format.")
    if plugin.ignored_modules:
        raise InputError("FSDP's ignored_modules is not supported.")
    if plugin.activation_checkpointing:
        raise InputError(
            "FSDP's own activation checkpointing would recompute a layer with other routing. Turn it off, and set the"
            " trainer's `activation_checkpointing`."
        )
    if not plugin.reshard_after_forward:
        raise InputError(
            "With reshard_after_forward off, every rank would keep the full model. Launch without FSDP for that."
        )
    if args.bf16_full_eval or args.fp16_full_eval:
        raise InputError("`bf16_full_eval` and `fp16_full_eval` would cast the shards, so they do not work with FSDP.")


def _replicated_trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad and not is_sharded(weight)]


def _shard_state_dict(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Replace the full tensors of sharded weights by this rank's shards, before `load_state_dict` copies them."""
    for name, weight in model.named_parameters(prefix.rstrip(".")):
        if name in state and is_sharded(weight) and not is_sharded(state[name]) and state[name].shape == weight.shape:
            state[name] = RowShard(weight).shard(state[name])
