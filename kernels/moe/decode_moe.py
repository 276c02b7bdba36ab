"""The MoE op for a decode step. It has no backward pass, and leaves the sum over each token's experts pending.

For a few tokens on Hopper nothing is sorted: the skinny GEMM reads the expert ids itself, and has LoRA inside.
"""

from torch import Tensor

from ..gemm.dispatch import GemmDispatcher
from ..gemm.skinny import skinny_expert_gemm, supports_experts
from ..operands import Activation, Projection
from ..pending_sum import PairRouting, PendingSum
from .act_and_mul import activate_pending
from .permute import moe_permute
from .projections import begin_projections


def decode_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    gemm: GemmDispatcher,
    padding_mask: Tensor | None = None,
) -> PendingSum:
    """Compute what `fused_moe` does. The adapters are contiguous, and no kernel of this step writes them.

    Tokens that `padding_mask` [T, 1] marks may be skipped, so that no expert is read for them alone.
    """
    x = x.contiguous()
    topk_ids = topk_ids.contiguous()
    num_experts = up.weight.shape[0]
    routing = PairRouting(topk_ids, topk_weights.contiguous(), None, num_experts)
    keeps_order = gemm.selector.batch_invariant or gemm.fp8_activations
    if not keeps_order and supports_experts(x, topk_ids, (up, down), gemm.device_info):
        preact = skinny_expert_gemm(x, topk_ids, up, gather=True)
        hidden = activate_pending(preact, activation, gemm.device_info)
        return skinny_expert_gemm(hidden, topk_ids, down, gather=False)._replace(routing=routing)
    sorted_tokens = moe_permute(topk_ids, num_experts, gemm.device_info, padding_mask)
    _, down_output, finish = begin_projections(x, sorted_tokens, up, down, activation, gemm)
    finish()
    return PendingSum(down_output.out[None], x.dtype, routing._replace(pair_rows=sorted_tokens.pair_rows))
