"""Record the experts that routers choose, and make them choose the same again.

A router picks with `topk` over one score per expert. Inside a router we answer that one call, and the
family's own code turns the answer into routing weights, with gradients.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..backends import ops
from .experts import expert_count, experts_modules

FREE = -1


@dataclass
class Routing:
    """The routing of one forward. `forced` is [tokens, layers, K], with FREE where the router decides.

    By expert layer, `chosen` is what was used and `preferred` what the router would have taken, both [tokens, K].
    """

    forced: Tensor | None = None
    chosen: dict[int, Tensor] = field(default_factory=dict)
    preferred: dict[int, Tensor] = field(default_factory=dict)
    experts: int = 0
    open_modes: list[TorchFunctionMode] = field(default_factory=list)

    def forced_at(self, layer: int) -> Tensor | None:
        return None if self.forced is None else self.forced[:, layer]

    def record(self, layer: int, chosen: Tensor, preferred: Tensor, experts: int) -> None:
        self.chosen[layer], self.preferred[layer], self.experts = chosen, preferred, max(self.experts, experts)


def stacked(by_layer: dict[int, Tensor]) -> Tensor:
    """[tokens, layers, K]"""
    return torch.stack([by_layer[layer] for layer in sorted(by_layer)], 1)


_current: ContextVar[Routing | None] = ContextVar("routing", default=None)


def current_routing() -> Routing | None:
    return _current.get()


@contextmanager
def routed(routing: Routing) -> Iterator[Routing]:
    already_open = len(routing.open_modes)
    token = _current.set(routing)
    try:
        yield routing
    finally:
        # torch runs no forward hook after KeyboardInterrupt or SystemExit, so a router may have left its mode open.
        while len(routing.open_modes) > already_open:
            routing.open_modes.pop().__exit__(None, None, None)
        _current.reset(token)


@dataclass(eq=False)
class _RouterHooks:
    """A `fused` router follows the routing by itself, where the kernels run."""

    layer: int
    experts: int
    top_k: int | None
    fused: bool = False

    def enter(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if (routing := _current.get()) and not (self.fused and ops.uses_triton(inputs[0].device)):
            routing.open_modes.append(_AnswerTopK(routing, self).__enter__())

    def leave(self, *_: Any) -> None:
        if (routing := _current.get()) and routing.open_modes:
            routing.open_modes.pop().__exit__(None, None, None)


class _AnswerTopK(TorchFunctionMode):
    def __init__(self, routing: Routing, router: _RouterHooks) -> None:
        super().__init__()
        self.routing, self.router = routing, router

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.topk, Tensor.topk):
            return func(*args, **kwargs)
        scores, k = args[0], args[1] if len(args) > 1 else kwargs["k"]
        # Grouped routers also rank groups, and experts within a group.
        if scores.ndim != 2 or (scores.shape[1], k) != (self.router.experts, self.router.top_k):
            return func(*args, **kwargs)
        routing, layer = self.routing, self.router.layer
        if ops.uses_triton(scores.device) and kwargs.get("largest", True):
            values, own = ops.topk(scores.detach(), k)
        else:
            values, own = func(scores.detach(), *args[1:], **kwargs)
        if layer not in routing.chosen:
            forced = routing.forced_at(layer)
            chosen = own if forced is None else torch.where(forced == FREE, own, forced)
            routing.record(layer, chosen, own, scores.shape[1])
        ids = routing.chosen[layer]
        if ids is not own or scores.requires_grad:
            values = scores.gather(1, ids)
        return torch.return_types.topk((values, ids))


def router_hooks(module: nn.Module) -> _RouterHooks | None:
    owners = (getattr(hook, "__self__", None) for hook in module._forward_hooks.values())
    return next((owner for owner in owners if isinstance(owner, _RouterHooks)), None)


def watch_routers(model: nn.Module) -> None:
    for layer, (name, experts) in enumerate(experts_modules(model)):
        block = model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])
        router = getattr(block, "router", None) or getattr(block, "gate", None)
        router = getattr(router, "base_layer", router)
        if router is None or isinstance(router, nn.Linear):
            router = block
        if router_hooks(router):
            continue
        top_k = getattr(router, "top_k", None) or getattr(experts.config, "num_experts_per_tok", None)
        hooks = _RouterHooks(layer, expert_count(experts), top_k)
        router.register_forward_pre_hook(hooks.enter)
        router.register_forward_hook(hooks.leave, always_call=True)
