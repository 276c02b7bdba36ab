"""A forward with fewer kernels for the common attention block, where rows lie end to end or train under SDPA."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..backends import ops
from ..kernels.rotary import Norms
from .dense import RMSNorm

# Projections, an optional norm per head, and the rotary embedding over the whole head. Each is tested against stock.
BLOCKS = {"Qwen3MoeAttention", "GraniteMoeAttention", "MixtralAttention", "LlamaAttention"}


def _forward(block: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    pair = [block.q_norm, block.k_norm] if "q_norm" in block._modules else []
    cached = options.get("cache") is not None or options.get("past_key_values") is not None
    # Outside training, logits must not change in their last bits with `use_cache`.
    padded = block.training and not cached and block.config._attn_implementation == "sdpa"
    padded = padded and ops.uses_triton(hidden_states.device)
    own_norms = all(type(norm) is RMSNorm and not norm.weight.requires_grad for norm in pair)
    if args or not ("attend" in options or padded) or not own_norms:
        return type(block).forward(block, hidden_states, *args, **options)
    norms = Norms(pair[0].weight, pair[1].weight, pair[0].variance_epsilon) if pair else None
    attend, batch, x = options.pop("attend", None), hidden_states.shape[:2], hidden_states.flatten(0, 1)
    cos, sin = (each.expand(*batch, -1).flatten(0, 1) for each in options.pop("position_embeddings"))
    projected = ops.side_by_side(x, block.q_proj, block.k_proj, block.v_proj)
    query, key, value = (each.unflatten(1, (-1, block.head_dim)) for each in projected)
    options["scaling"], options["dropout"] = block.scaling, block.attention_dropout if block.training else 0.0
    if type(block).__name__ in ("Qwen3MoeAttention", "MixtralAttention"):
        options["sliding_window"] = getattr(block.config, "sliding_window", None)
    vectors = *ops.rotate(query, key, cos, sin, norms), value
    if attend:
        mixed = attend(block, *vectors, options)
    else:
        by_head = (each.unflatten(0, batch).transpose(1, 2) for each in vectors)
        mixed, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](block, *by_head, options.pop("attention_mask", None), **options)
    return block.o_proj(mixed.reshape(*batch, -1)), None


def use_fused_attention(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in BLOCKS and kind.__module__.startswith("transformers.models."):
            vars(module).setdefault("forward", partial(_forward, module))
