"""Routing replay: record the experts that routers choose, and make them choose the same again.

Inside a router we answer the calls that make its choice, and the family's own code turns the answer into routing
weights, with gradients. Those calls are a `topk` over one score per expert, a lookup in a table of experts by token,
or one `max` after another.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..log import log_once
from ..platforms import ops, router_ops
from .experts import expert_count, experts_modules, moe_block
from .forward_batch import UNFORCED, ForwardBatch, current_batch
from .linear import Linear
from .overrides import HFModule

# Text never reaches the routers of these parts, so they must not count among the MoE layers.
OTHER_MODALITIES = re.compile("vision|visual|audio|talker")


@dataclass(eq=False)
class RouterHooks:
    """Intercepts one router's choice while it runs under a `ForwardBatch`. A `fused` router reads the batch itself."""

    layer: int
    num_experts: int
    top_k: int | None
    fused: bool = False

    def enter(self, router: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        batch = current_batch()
        if batch and not (self.fused and ops.uses_triton(inputs[0].device)):
            batch.open_modes.append(_ChoiceInterceptor(batch, self, router).__enter__())

    def leave(self, router: nn.Module, _: Any, outputs: Any) -> None:
        batch = current_batch()
        if not (batch and batch.open_modes):
            return
        mode = batch.open_modes.pop()
        mode.__exit__(None, None, None)
        assert isinstance(mode, _ChoiceInterceptor)
        if outputs is None or self.layer in batch.routes.used:  # A router that raised has no outputs.
            return
        if mode.maxima and isinstance(outputs, tuple) and len(outputs) == 3:
            batch.routes.record(self.layer, outputs[2], torch.stack(mode.maxima, 1), self.num_experts)
        else:
            log_once(f"Routes are not replayed: {type(router).__name__} chooses its experts in an unknown way.")


class _ChoiceInterceptor(TorchFunctionMode):
    """Lasts for one call of a router."""

    def __init__(self, batch: ForwardBatch, hooks: RouterHooks, router: nn.Module) -> None:
        super().__init__()
        self.batch = batch
        self.hooks = hooks
        self.router = router
        self.masked: Tensor | None = None  # The last result of `masked_fill`, and its input.
        self.unmasked: Tensor | None = None
        self.maxima: list[Tensor] = []  # The router's own choices by `max`, each [tokens].
        self.num_removed = 0  # How many of those it has taken out of the scores.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            k = args[1] if len(args) > 1 else kwargs["k"]
            if self._ranks_experts(args[0], k) and kwargs.get("largest", True):
                return self._topk(args[0], k)
        result = func(*args, **kwargs)
        if func is Tensor.masked_fill:
            self.masked = result
            self.unmasked = args[0]
        elif func is Tensor.__getitem__ and self._is_expert_table(args[0]):
            return self._choose(result.long(), self.hooks.num_experts)
        elif func is Tensor.max and kwargs.get("dim") == -1 and args[0].shape[1:] == (self.hooks.num_experts,):
            return self._max(args[0], result.indices)
        elif func is torch.scatter:
            self.num_removed = len(self.maxima)
        return result

    def _ranks_experts(self, scores: Tensor, k: int) -> bool:
        """Tell the choice from a ranking of groups or within one. There may be scores for choosing no expert."""
        is_within_groups = scores.ndim > 2 and hasattr(self.router, "num_group")
        return not is_within_groups and scores.shape[-1] >= self.hooks.num_experts and self.hooks.top_k in (k, None)

    def _is_expert_table(self, tensor: Tensor) -> bool:
        is_held = any(tensor is each for each in (*self.router._buffers.values(), *self.router._parameters.values()))
        return is_held and not tensor.is_floating_point() and tensor.shape[1:] == (self.hooks.top_k,)

    def _choose(self, preferred: Tensor, num_choices: int) -> Tensor:
        """Return the experts to use in place of the router's own, [tokens, top_k]."""
        routes = self.batch.routes
        layer = self.hooks.layer
        if layer not in routes.used:
            forced = self.batch.routes_to_force(layer)
            used = preferred if forced is None else torch.where(forced == UNFORCED, preferred, forced)
            routes.record(layer, used, preferred, num_choices)
        return routes.used[layer]

    def _topk(self, scores: Tensor, k: int) -> Any:
        by_token = scores.detach().flatten(0, -2)
        values, preferred = router_ops.topk(by_token, k)
        used = self._choose(preferred, scores.shape[-1])
        shape = (*scores.shape[:-1], k)
        if used is not preferred or scores.requires_grad:
            # A forced expert keeps its score even if the router has now masked its group.
            source = self.unmasked if scores is self.masked and self.unmasked is not None else scores
            values = source.gather(-1, used.view(shape))
        return torch.return_types.topk((values.view(shape), used.view(shape)))

    def _max(self, scores: Tensor, indices: Tensor) -> Any:
        """Answer every `max` of one round with that round's forced expert.

        Such a router draws random numbers in training, so a recomputation repeats the call with the same routes forced.
        """
        ids = indices.flatten()
        if len(self.maxima) == self.num_removed:
            self.maxima.append(ids)
        if self.batch.forced_routes is not None:
            forced = self.batch.forced_routes[:, self.hooks.layer, self.num_removed]
            ids = torch.where(forced == UNFORCED, ids, forced)
        return torch.return_types.max((scores.gather(1, ids[:, None]).view_as(indices), ids.view_as(indices)))


def router_hooks(module: nn.Module) -> RouterHooks | None:
    """Return the hooks that `hook_routers` put on this module, if it is a router."""
    owners = (getattr(hook, "__self__", None) for hook in module._forward_hooks.values())
    return next((owner for owner in owners if isinstance(owner, RouterHooks)), None)


def hook_routers(model: nn.Module) -> list[nn.Module]:
    """Make every router that text passes record and replay its routes, and return those routers."""
    routers: list[nn.Module] = []
    for name, router, num_experts, top_k in list(_registry_routers(model)) or _other_routers(model):
        if OTHER_MODALITIES.search(name):
            continue
        if not router_hooks(router):
            hooks = RouterHooks(len(routers), num_experts, top_k)
            router.register_forward_pre_hook(hooks.enter)
            router.register_forward_hook(hooks.leave, always_call=True)
        routers.append(router)
    return routers


def _registry_routers(model: nn.Module) -> Iterator[tuple[str, HFModule, int, int | None]]:
    """Yield a name, the module that chooses, the number of experts and top-k, for each experts module of ours."""
    for name, experts in experts_modules(model):
        block = moe_block(model, name)
        router: HFModule = getattr(block, "router", None) or getattr(block, "gate", None)
        router = router.get_base_layer() if hasattr(router, "get_base_layer") else router
        if router is None or type(router) in (nn.Linear, Linear):
            router = block  # It calls `topk` itself.
        settings = (router, "top_k"), (experts.config, "num_experts_per_tok"), (experts.config, "top_k_experts")
        top_k = next(filter(None, (getattr(owner, setting, None) for owner, setting in settings)), None)
        yield name, router, expert_count(experts), top_k


def _other_routers(model: nn.Module) -> Iterator[tuple[str, HFModule, int, int | None]]:
    """Yield the same for experts that are not in transformers' registry. The module with `top_k` chooses."""
    block: HFModule
    for name, block in model.named_modules():
        router = block._modules.get("router")
        if router is None:
            continue
        chooser = router if hasattr(router, "top_k") else block
        counted = router if hasattr(router, "num_experts") else block._modules.get("experts")
        if hasattr(chooser, "top_k") and hasattr(counted, "num_experts"):
            yield name, chooser, counted.num_experts, chooser.top_k
