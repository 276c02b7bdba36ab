"""`ForwardBatch`: everything that our layers need to know about one forward.

transformers' models pass only some of their arguments down to their layers, so the batch travels in a context variable.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedConfig

from ..kernels.operands import Lora

ATTENTION_IMPLEMENTATION = "trainer_ext"
UNFORCED = -1  # In forced routes: the router decides.

# From an attention module, its query, key and value as [tokens, heads, head_dim], and the options that it passed.
AttentionBackend = Callable[[nn.Module, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
# From a recurrent op and its inputs to its output. All the tensors are [tokens, ...].
RecurrenceBackend = Callable[..., Tensor]


class UnsupportedAttention(Exception):
    """The model's attention cannot run on a backend of ours, for the reason given."""


@dataclass
class RecordedRoutes:
    """What the routers did in one forward.

    By MoE layer, `used` holds each token's experts, and `preferred` those that the router would have chosen itself.
    Both are [tokens, top_k].
    """

    used: dict[int, Tensor] = field(default_factory=dict)
    preferred: dict[int, Tensor] = field(default_factory=dict)
    num_experts: int = 0

    def record(self, layer: int, used: Tensor, preferred: Tensor, num_experts: int) -> None:
        self.used[layer] = used
        self.preferred[layer] = preferred
        self.num_experts = max(self.num_experts, num_experts)


def stack_routes(by_layer: dict[int, Tensor]) -> Tensor:
    """Return [tokens, MoE layers, top_k]."""
    return torch.stack([by_layer[layer] for layer in sorted(by_layer)], 1)


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    """One forward. Activation checkpointing recomputes a layer under the same batch, and so with the same routes.

    Attributes:
        attention: Attends over sequences that are packed into a batch of one row, and holds their bounds. None leaves
            attention to the model.
        recurrence: Runs the recurrent ops over the same sequences, and holds their states. None leaves them to the
            model.
        latent_layers: The MLA layers whose KV cache holds the latent, so that they must not expand it.
        forced_routes: [tokens, MoE layers, top_k] experts to replay, with UNFORCED where the router decides.
        routes: Where the routers record what they did.
        padding_mask: [tokens, 1], true for tokens that only pad a CUDA graph's batch. The experts skip them.
        is_decode: Each sequence brings one token, and under expert parallel every rank has as many.
        lora_weights: Contiguous copies of the adapters, by layer, which a rollout makes once.
        layer_runner: Called as `layer_runner(layer, hidden_states, *args, **kwargs)` in place of each decoder layer's
            forward.
        before_experts_output: Called between the kernels that the experts' backward needs and those that only their
            output does. A piecewise CUDA graph is cut there.
        batch_invariant: Every op reduces in an order that depends on nothing but the token's own sequence.
            `run_backbone` sets it from the model. The two backends also run in backward, where no batch is current,
            so they hold a flag of their own.
        open_modes: The torch function mode through which the running router replays its routes.
    """

    attention: AttentionBackend | None = None
    recurrence: RecurrenceBackend | None = None
    latent_layers: Container[int] = ()
    forced_routes: Tensor | None = None
    routes: RecordedRoutes = field(default_factory=RecordedRoutes)
    padding_mask: Tensor | None = None
    is_decode: bool = False
    lora_weights: Mapping[nn.Module, Lora] = field(default_factory=dict)
    layer_runner: Callable[..., Tensor] | None = None
    before_experts_output: Callable[[], None] | None = None
    batch_invariant: bool = False
    open_modes: list[TorchFunctionMode] = field(default_factory=list)

    def routes_to_force(self, layer: int) -> Tensor | None:
        """Return one MoE layer's experts from an earlier pass over this batch, or else the forced ones."""
        if layer in self.routes.used:
            return self.routes.used[layer]
        return None if self.forced_routes is None else self.forced_routes[:, layer]


_current: ContextVar[ForwardBatch | None] = ContextVar("forward_batch", default=None)


def current_batch() -> ForwardBatch | None:
    """Return the batch of the running forward. A plain call of the model has none."""
    return _current.get()


def in_batch_invariant_mode() -> bool:
    """Return whether the running forward is batch-invariant."""
    batch = _current.get()
    return batch is not None and batch.batch_invariant


@contextmanager
def set_forward_batch(batch: ForwardBatch, config: PreTrainedConfig) -> Iterator[ForwardBatch]:
    """Make `batch` current, and select its attention in the text model's `config`.

    Under an implementation that it does not know, transformers builds no mask. So ours must not outlive the forward.
    """
    token = _current.set(batch)
    implementation = config._attn_implementation
    if batch.attention is not None:
        AttentionInterface.register(ATTENTION_IMPLEMENTATION, _attention_forward)
        config._attn_implementation_internal = ATTENTION_IMPLEMENTATION
    try:
        yield batch
    finally:
        # torch runs no forward hook after KeyboardInterrupt or SystemExit, so a router may have left its mode open.
        while batch.open_modes:
            batch.open_modes.pop().__exit__(None, None, None)
        config._attn_implementation_internal = implementation
        _current.reset(token)


def _attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    """Hand [1, heads, tokens, head_dim] tensors to the batch's backend. This is our entry in the registry."""
    batch = current_batch()
    if batch is None or batch.attention is None:
        raise RuntimeError("The model was called while another thread generates or trains with it.")
    if attention_mask is not None:
        raise UnsupportedAttention("its attention builds a mask of its own")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return batch.attention(module, query, key, value, options)[None], None
