"""MoE blocks in decode, where the sum over each token's experts is left to the norm that follows."""

from functools import partial

from torch import Tensor

from ..kernels.pending_sum import PendingSum
from ..platforms import ops
from .experts import IMPLEMENTATION
from .overrides import HFModule, can_bypass, find_submodule, has_foreign_hooks, override_of
from .shared_expert import shared_expert, shared_expert_block_forward


def mark_plain_block(block: HFModule) -> None:
    """Note that a block is known to hand its input and its buffers to a router, and the choice to its experts."""
    block.is_plain_moe = True


def run_block_in_parts(block: HFModule, x: Tensor) -> list[Tensor | PendingSum] | None:
    """Return the routed experts' output for `x` [tokens, hidden], and any shared expert's. None for another block."""
    if vars(block).get("is_plain_moe") and can_bypass(block):
        _, weights, expert_ids = find_submodule(block, "gate", "router")(x, *block._buffers.values())
        return [call_experts(block.experts, x, expert_ids, weights)]
    is_ours = override_of(block) is shared_expert_block_forward and not has_foreign_hooks([block])
    if not is_ours or "fc1_latent_proj" in block._modules:
        return None

    def routed(x: Tensor) -> Tensor | PendingSum:
        _, weights, expert_ids = block.gate(x)
        return call_experts(block.experts, x, expert_ids, weights)

    return ops.run_on_parallel_streams(x, routed, partial(shared_expert, block))


def call_experts(experts: HFModule, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor | PendingSum:
    """Call an experts module, or the adapters around it. The sum is left pending if only our code sees the output."""
    wrappers = [experts]
    while "base_layer" in wrappers[-1]._modules:
        wrappers.append(wrappers[-1].base_layer)
    if wrappers[-1].config._experts_implementation == IMPLEMENTATION and all(map(can_bypass, wrappers)):
        return experts(x, expert_ids, weights, defer_sum=True)
    return experts(x, expert_ids, weights)
