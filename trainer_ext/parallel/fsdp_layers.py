"""Decoder layers under FSDP2: how quantized weights travel, and forwards that do without FSDP's own hooks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..errors import InputError
from ..layers.quantized_tensor import QuantizedTensor
from ..platforms.memory import free_memory

CODES = "quantized_data"
ALIGNMENT = 256


@dataclass(eq=False)
class Codes:
    """A layer's codes and scales lie end to end in one plain parameter, which FSDP shards like any other.

    Its quantized weights become views of that parameter. They stay valid, since FSDP frees and fills one storage.
    """

    places: dict[QuantizedTensor, dict[str, tuple[slice, torch.dtype, torch.Size]]] = field(default_factory=dict)
    bound: Tensor | None = None

    def take(self, layer: nn.Module) -> None:
        weights: list[QuantizedTensor] = [each for each in layer.parameters() if isinstance(each, QuantizedTensor)]
        size = 0
        for weight in weights:
            self.places[weight] = {}
            for name, held in weight.stored.tensors().items():
                self.places[weight][name] = slice(size, size + held.nbytes), held.dtype, held.shape
                size += -(-held.nbytes // ALIGNMENT) * ALIGNMENT
        if not weights:
            return
        joined = torch.zeros(size, dtype=torch.uint8, device=weights[0].device)
        for weight, places in self.places.items():
            for name, (at, dtype, shape) in places.items():
                joined[at].view(dtype).view(shape).copy_(getattr(weight.stored, name))
            weight.hold(weight.stored.map(lambda _: joined.new_empty(0)))
        # torch 2.11 shards floats only. fp32 is the one type that no copy converts, so every bit arrives.
        layer.register_parameter(CODES, nn.Parameter(joined.view(torch.float32), requires_grad=False))

    def __call__(self, layer: nn.Module, *_: Any) -> None:
        """Runs once the layer is gathered."""
        if not self.places or (whole := layer.get_parameter(CODES)) is self.bound:
            return
        self.bound, joined = whole, whole.detach().view(torch.uint8)
        for weight, places in self.places.items():
            views = {name: joined[at].view(dtype).view(shape) for name, (at, dtype, shape) in places.items()}
            weight.hold(replace(weight.stored, **views))  # type: ignore[arg-type]


@dataclass(eq=False)
class Shard:
    """What a sharded layer keeps in its `shard` attribute. `before` and `after` are the keys of FSDP's two hooks."""

    codes: Codes
    before: int
    after: int
    whole_bytes: int
    gathered: bool = False


def sharded_layers(model: nn.Module) -> list[Any]:
    """Empty unless the model runs under FSDP. These layers have their weights only inside their own `__call__`."""
    return [module for module in model.modules() if isinstance(vars(module).get("shard"), Shard)]


@contextmanager
def _in_place_of_hooks(
    layers: list[Any], before: Callable[[Any], None], after: Callable[[Any], None]
) -> Iterator[None]:
    """FSDP's hooks want to be entered from the top of the model, and fork streams that a CUDA graph cannot hold."""
    with ExitStack() as stack:
        for layer in layers:
            pairs = (
                (layer._forward_pre_hooks, layer.shard.before, before),
                (layer._forward_hooks, layer.shard.after, after),
            )
            for hooks, key, action in pairs:
                stack.callback(hooks.update, {key: hooks[key]})
                hooks[key] = lambda module, *_, action=action: action(module)
            stack.callback(layer.reshard)
        yield


@contextmanager
def unsharded_per_layer(model: nn.Module) -> Iterator[None]:
    """For a forward with no gradients that may raise midway, which FSDP would not get over. All processes run it."""
    layers = [layer for layer in sharded_layers(model) if not layer.shard.gathered]
    with _in_place_of_hooks(layers, lambda layer: layer.unshard(), lambda layer: layer.reshard()):
        yield


@contextmanager
def unsharded(model: Any) -> Iterator[None]:
    """Within this, a process holds all the weights and runs forwards without the others. All of them enter it."""
    layers = [layer for layer in sharded_layers(model) if not layer.shard.gathered]
    if layers:
        _require_room([layer.shard.whole_bytes for layer in layers], model.device)
    with _in_place_of_hooks(layers, lambda _: None, lambda _: None), ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            for layer in layers:
                layer.unshard()
                layer.shard.codes(layer)
                layer.shard.gathered = True
                stack.callback(setattr, layer.shard, "gathered", False)
        yield


def _require_room(sizes: list[int], device: torch.device) -> None:
    """A layer arrives in a buffer of its own before it is copied to its place."""
    needed, free = sum(sizes) + max(sizes), torch.tensor([free_memory(device)], device=device)
    dist.all_reduce(free, dist.ReduceOp.MIN)
    if needed > int(free):
        raise InputError(
            f"Under FSDP, a rollout gathers all the weights in each process. That takes {needed / 2**30:.1f} GiB, and"
            f" {int(free) / 2**30:.1f} GiB is free. Launch without FSDP and set expert_parallel_size, which divides"
            " the experts in rollouts too, or roll out on a vLLM server."
        )
