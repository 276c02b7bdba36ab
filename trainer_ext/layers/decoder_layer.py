"""The decoder layer's forward, which a `ForwardBatch` may take over, and decode's version with fused add + RMSNorm."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from ..kernels.pending_sum import PendingSum
from ..kernels.rms_norm_ref import BlockOutput
from ..platforms import ops
from ..platforms.decode_ops import finished
from .forward_batch import current_batch
from .fused_attention import fused_attention_forward
from .moe_block import call_experts, run_block_in_parts
from .overrides import HFModule, find_submodule, has_foreign_hooks, override_of
from .rms_norm import RMSNorm

# What families call the parts of a layer. The mixer is attention, a recurrence or, in a layer of one block, an MLP.
FIRST_NORM = ("input_layernorm", "operator_norm", "norm")
MIXER = ("self_attn", "linear_attn", "mamba", "conv", "mixer")
SECOND_NORM = ("post_attention_layernorm", "ffn_norm")
MLPS = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")  # A layer with two adds their outputs.


def decoder_layer_forward(layer: HFModule, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the layer through the batch's `layer_runner`, if it has one."""
    batch = current_batch()
    run = batch.layer_runner if batch and batch.layer_runner else layer_body(layer)
    return run(layer, hidden_states, *args, **kwargs)


def layer_body(layer: HFModule) -> Callable[..., Tensor]:
    """Return what computes the layer, as `body(layer, hidden_states, ...)`. That includes activation checkpointing."""
    return vars(layer).get("body") or type(layer).forward


def set_layer_body(layer: HFModule, body: Callable[..., Tensor], capturable: bool = True) -> None:
    """Compute the layer by `body`, in place of its class's forward. Unless `capturable`, it stays out of graphs."""
    layer.body = body
    layer.is_capturable = capturable


def is_capturable(layer: HFModule) -> bool:
    return vars(layer).get("is_capturable", True)


def fused_add_norm_obstacle(layers: list[HFModule]) -> str | None:
    """Return why these layers cannot run through `FusedAddNorm`, or None."""
    norms = [module for layer in layers for name, module in layer.named_children() if "norm" in name]
    if has_foreign_hooks(layers + norms):
        return "the layers or their norms have hooks"
    if not all(type(norm) is RMSNorm and override_of(norm) is None for norm in norms):
        return "the norms are adapted or replaced"
    if not all(override_of(layer) is decoder_layer_forward for layer in layers):
        return "the layers have a forward of someone else's"
    if any(find_submodule(layer, "per_layer_projection") for layer in layers):
        return "the layers take embeddings of their own"
    return None


class FusedAddNorm:
    """A layer runner for one forward without gradients. It adds each residual inside the norm that reads the sum.

    That kernel also adds up a block's partial sums and experts, and applies the norms of its output. A layer's last sum
    belongs to the next layer's norm, so each layer computes that as well.
    """

    def __init__(self, layers: list[HFModule]) -> None:
        self.next_layer = dict(pairwise([*layers, *layers[-1:]]))
        self.normed: Tensor | None = None

    def __call__(self, layer: HFModule, residual: Tensor, per_layer_input: None = None, **kwargs: Any) -> Tensor:
        normed = find_submodule(layer, *FIRST_NORM)(residual) if self.normed is None else self.normed
        if vars(layer).get("block_type") in ("moe", "mlp"):
            kwargs = {}
        mixed = _run_block(find_submodule(layer, *MIXER), normed, **kwargs)
        if find_submodule(layer, "post_feedforward_layernorm"):
            residual, output = _sandwich_mlp(layer, residual, mixed.x)
        elif norm := find_submodule(layer, *SECOND_NORM):
            multiplier = vars(layer).get("residual_multiplier")
            residual, normed = norm.add_and_norm(residual, mixed._replace(multiplier=multiplier))
            mlps = [mlp for name in MLPS if (mlp := find_submodule(layer, name))]
            output, *others = ops.run_on_parallel_streams(normed, *(partial(_run_block, mlp) for mlp in mlps))
            if others:
                output = output._replace(other_branch=finished(others[0].x))
            output = output._replace(multiplier=multiplier)
        else:
            output = mixed
        # The last layer takes this kernel too, for its bits, and its normed result goes unused.
        next_norm = find_submodule(self.next_layer[layer], *FIRST_NORM)
        residual, self.normed = next_norm.add_and_norm(residual, output)
        return residual


def _run_block(block: HFModule, x: Tensor, **kwargs: Any) -> BlockOutput:
    """Run a mixer or an MLP on [1, tokens, hidden]. Those that we know leave their last sum to the norm."""
    if parts := run_block_in_parts(block, x[0]):
        return BlockOutput(parts[0], other_branch=finished(parts[1]) if parts[1:] else None)
    if override_of(block) is fused_attention_forward and not has_foreign_hooks([block]):
        kwargs["defer_sum"] = True
    output = block(x, **kwargs)
    return BlockOutput(output[0] if isinstance(output, tuple) else output)


def _sandwich_mlp(
    layer: HFModule, residual: Tensor, attention_output: Tensor | PendingSum
) -> tuple[Tensor, BlockOutput]:
    """Run the rest of a layer that has a norm after each block too, and may have experts beside its dense MLP."""
    attended = BlockOutput(attention_output, post_norm=layer.post_attention_layernorm.operands())
    post_norm = layer.post_feedforward_layernorm.operands()
    if not layer.enable_moe_block:
        residual, normed = layer.pre_feedforward_layernorm.add_and_norm(residual, attended)
        return residual, BlockOutput(layer.mlp(normed), post_norm=post_norm, scale=layer.layer_scalar)
    residual, normed = layer.pre_feedforward_layernorm_2.add_and_norm(residual, attended)

    def experts(x: Tensor) -> Tensor | PendingSum:
        _, routing_weights, expert_ids = layer.router(x)
        return call_experts(layer.experts, normed[0], expert_ids, routing_weights)

    def dense(x: Tensor) -> Tensor:
        return layer.post_feedforward_layernorm_1(layer.mlp(layer.pre_feedforward_layernorm(x)))

    routed_output, dense_output = ops.run_on_parallel_streams(residual[0], experts, dense)
    branch_norm = layer.post_feedforward_layernorm_2.operands()
    return residual, BlockOutput(routed_output, branch_norm, finished(dense_output), post_norm, layer.layer_scalar)
