"""One decoder layer, recorded for a fixed number of tokens in pieces around its attention, and played back.

Attention runs outside the graphs, so rows, masks and lengths are free. Backward plays the forward again, as an
activation checkpoint would.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers.utils.output_capturing import _active_collector as collector

from ..layers.experts import Recorded, recorded
from ..layers.routing import Routing, routed


@dataclass(frozen=True)
class Call:
    """What one forward of a layer is given besides its hidden states. `forced` is [tokens, K]."""

    batch: torch.Size
    angles: tuple[Tensor, Tensor]
    mix: Callable[..., Tensor]
    forced: Tensor | None


class Inputs:
    """The tensors that graphs read, shared by all layers and sizes. Rows past the tokens are zero."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.buffers = capacity, dict[Any, Tensor]()
        self.padding = torch.zeros(capacity, 1, dtype=torch.bool, device=device)
        self.angles: Tensor | None = None
        self.tokens = 0

    def like(self, name: str, tensor: Tensor, size: int) -> Tensor:
        key = name, tensor.shape[1:], tensor.dtype
        if key not in self.buffers:
            self.buffers[key] = tensor.new_zeros(self.capacity, *tensor.shape[1:])
        return self.buffers[key][:size]

    def prepare(self, call: Call, places: list[Tensor]) -> None:
        """Does nothing after a model's first layer."""
        tokens = call.batch.numel()
        if tokens != self.tokens:
            for buffer in self.buffers.values() if tokens < self.tokens else ():
                buffer[tokens : self.tokens] = 0
            self.padding[:tokens], self.padding[tokens:], self.tokens, self.angles = False, True, tokens, None
        if call.angles[0] is not self.angles:
            self.angles = call.angles[0]
            for place, given in zip(places, call.angles, strict=True):
                place[:tokens].view(*call.batch, -1).copy_(given)


@dataclass
class Pieces:
    """`plays` are the graphs, `given` the tensors that they read and `found` those that they write, all by name."""

    inputs: Inputs
    plays: dict[str, Callable[[], None]] = field(default_factory=dict)
    given: dict[str, list[Tensor]] = field(default_factory=dict)
    found: dict[str, list[Tensor]] = field(default_factory=dict)
    used: list[bool] = field(default_factory=list)  # Which of the trained weights have a gradient.

    def give(self, name: str, *tensors: Tensor) -> None:
        for place, tensor in zip(self.given[name], tensors, strict=True):
            place[: len(tensor)] = tensor

    def read(self, name: str) -> list[Tensor]:
        """Valid until another layer plays."""
        return [tensor[: self.inputs.tokens] for tensor in self.found[name]]

    def through_attention(self, x: Tensor, call: Call, track: bool) -> tuple[list[Tensor], Tensor]:
        """All that backward needs. Returns attention's inputs and its output."""
        self.inputs.prepare(call, self.given["angles"])
        self.give("x", x)
        if call.forced is not None:
            self.give("forced", call.forced)
        self.plays["projections"]()
        vectors = [each.requires_grad_(track) for each in self.read("vectors")]
        with torch.set_grad_enabled(track):
            mixed = call.mix(*vectors)
        self.give("mixed", mixed)
        self.plays["experts"]()
        return vectors, mixed


class Play(torch.autograd.Function):
    """From [tokens, hidden] to the same, and to the router's logits if they were recorded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pieces: Pieces, call: Call, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.pieces, ctx.call = pieces, call
        pieces.through_attention(x, call, False)
        if finish := pieces.plays.get("output"):
            finish()
        return tuple(each.clone() for each in pieces.read("outputs"))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *pulls: Tensor) -> tuple[Tensor | None, ...]:
        pieces = ctx.pieces
        vectors, mixed = pieces.through_attention(ctx.saved_tensors[0], ctx.call, True)
        pieces.give("pulls", *pulls)
        pieces.plays["experts_grad"]()
        pieces.give("vector_pulls", *torch.autograd.grad(mixed, vectors, pieces.read("mixed_pull")))
        pieces.plays["projections_grad"]()
        grads = iter(torch._foreach_mul(pieces.found["grads"], 1) if any(pieces.used) else ())  # Copies, in one call.
        return pieces.read("x_pull")[0].clone(), None, None, *(next(grads) if used else None for used in pieces.used)


def trace(
    layer: Any, x: Tensor, call: Call, inputs: Inputs, size: int, trained: list[tuple[Any, str]] | None,
    index: int, logits: bool, cut: Callable[..., Callable[[], None]],
) -> Pieces:  # fmt: skip
    """Run the layer on `size` rows of `inputs`, with `cut` called at the end of each piece.

    `trained` are the modules and names of the weights that get a gradient, or None for a forward alone. `index` is the
    layer's number among the expert layers.
    """
    pieces, training = Pieces(inputs), trained is not None

    def given(name: str, *tensors: Tensor, leaves: bool = False) -> list[Tensor]:
        pieces.given[name] = [inputs.like(f"{name}{at}", each, size) for at, each in enumerate(tensors)]
        return [each.detach().requires_grad_(leaves and training) for each in pieces.given[name]]

    def attend(_: Any, *vectors: Any) -> Tensor:
        pieces.found["vectors"] = [each.contiguous() for each in vectors[:3]]
        pieces.plays["projections"] = cut()
        mixed.extend(given("mixed", vectors[0], leaves=True))
        return mixed[0]

    def before_output() -> None:
        if training:
            pieces.plays["experts"] = cut()

    (x,), mixed, weights = given("x", x, leaves=True), list[Tensor](), []
    angles = [each[None] for each in given("angles", *(each[0] for each in call.angles))]
    forced = None if call.forced is None else given("forced", call.forced)[0][:, None].expand(-1, index + 1, -1)
    collected: dict[str, list[Tensor]] = {"router_logits": []} if logits else {}
    with ExitStack() as stack:
        # The weights' own autograd nodes belong to the caller's stream, and may have its hooks.
        for module, name in trained or ():
            stack.callback(module._parameters.__setitem__, name, module._parameters[name])
            weights.append(module._parameters[name].detach().requires_grad_())
            module._parameters[name] = weights[-1]
        stack.callback(setattr, layer, "gradient_checkpointing", layer.gradient_checkpointing)
        layer.gradient_checkpointing = False
        stack.callback(collector.reset, collector.set(collected))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(recorded(Recorded(inputs.padding[:size], before_output)))
        routing = stack.enter_context(routed(Routing(forced)))
        y = type(layer).forward(layer, x[None], position_embeddings=tuple(angles), attend=attend)[0]
        outputs = pieces.found["outputs"] = [y, *collected.get("router_logits", ())]
        pieces.found["routes"] = [each[index].contiguous() for each in (routing.chosen, routing.preferred) if each]
        last = "output" if "experts" in pieces.plays else "experts"
        pieces.plays[last] = cut(not training)
        if training:
            sources, pulls = [x, *weights], given("pulls", *outputs)
            mixed_pull, *late = torch.autograd.grad(outputs, mixed + sources, pulls, allow_unused=True)
            pieces.found["mixed_pull"], pieces.plays["experts_grad"] = [mixed_pull.contiguous()], cut()
            vectors = pieces.found["vectors"]
            early = torch.autograd.grad(vectors, sources, given("vector_pulls", *vectors), allow_unused=True)
            sums = [a if b is None else b if a is None else a + b for a, b in zip(early, late, strict=True)]
            pieces.used = [grad is not None for grad in sums[1:]]
            pieces.found["x_pull"] = [sums[0].contiguous()]
            pieces.found["grads"] = [grad.contiguous() for grad in sums[1:] if grad is not None]
            pieces.plays["projections_grad"] = cut(True)
    return pieces
