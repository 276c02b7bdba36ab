"""A forward for MoE blocks that add a shared expert to the routed ones."""

from functools import partial

import torch
from torch import Tensor

from ..platforms import ops
from .overrides import HFModule


def shared_expert_block_forward(block: HFModule, hidden_states: Tensor) -> Tensor:
    """Add the routed experts and the shared one.

    In a decode graph the shared expert runs beside the router and the routed experts. With gradients it runs first:
    a recomputation skips the routed experts' last kernels only if nothing after them saves a tensor.
    """
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    run_shared = partial(shared_expert, block)
    run_routed = partial(_routed_experts, block)
    if torch.is_grad_enabled():
        shared = run_shared(x)
        routed = run_routed(x)
    else:
        routed, shared = ops.run_on_parallel_streams(x, run_routed, run_shared)
    return (routed + shared).view(hidden_states.shape)


def shared_expert(block: HFModule, x: Tensor) -> Tensor:
    """Run the block's shared expert, and its sigmoid gate if it has one."""
    if "shared_expert_gate" not in block._modules:
        return block.shared_experts(x)
    output, gate = ops.run_on_parallel_streams(x, block.shared_expert, lambda x: block.shared_expert_gate(x).sigmoid())
    return gate * output


def _routed_experts(block: HFModule, x: Tensor) -> Tensor:
    _, weights, expert_ids = block.gate(x)
    if "fc1_latent_proj" in block._modules:
        return block.fc2_latent_proj(block.experts(block.fc1_latent_proj(x), expert_ids, weights))
    return block.experts(x, expert_ids, weights)
