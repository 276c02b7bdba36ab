"""A forward with fewer kernels for the common attention block, where rows lie end to end or train under SDPA."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..backends import ops
from ..kernels.rope_ref import QKNorm
from .dense import RMSNorm
from .forwards import is_stock

# Projections, an optional norm per head, and the rotary embedding over the whole head. Each is tested against stock.
BLOCKS = {"Qwen3MoeAttention", "GraniteMoeAttention", "MixtralAttention", "LlamaAttention"}


def _norms(block: Any) -> list[Any]:
    return [block.q_norm, block.k_norm] if "q_norm" in block._modules else []


def mixer(block: Any, hidden_states: Tensor, options: dict[str, Any]) -> Callable[..., Tensor] | None:
    """What attends between the block's projections, on [tokens, heads, width]. None if its own forward has to run."""
    cached = options.get("cache") is not None or options.get("past_key_values") is not None
    # Outside training, logits must not change in their last bits with `use_cache`.
    padded = block.training and not cached and block.config._attn_implementation == "sdpa"
    padded = padded and ops.uses_triton(hidden_states.device)
    own_norms = all(type(norm) is RMSNorm and not norm.weight.requires_grad for norm in _norms(block))
    if not (("attend" in options or padded) and own_norms):
        return None
    options = {name: value for name, value in options.items() if name != "position_embeddings"}
    options["scaling"], options["dropout"] = block.scaling, block.attention_dropout if block.training else 0.0
    if type(block).__name__ in ("Qwen3MoeAttention", "MixtralAttention"):
        options["sliding_window"] = getattr(block.config, "sliding_window", None)
    if attend := options.pop("attend", None):
        return lambda *vectors: attend(block, *vectors, options)
    return partial(_sdpa, block, hidden_states.shape[:2], options.pop("attention_mask", None), options)


def _sdpa(block: Any, batch: Any, mask: Tensor | None, options: dict[str, Any], *vectors: Tensor) -> Tensor:
    by_head = (each.unflatten(0, batch).transpose(1, 2) for each in vectors)
    return ALL_ATTENTION_FUNCTIONS["sdpa"](block, *by_head, mask, **options)[0].flatten(0, 1)


def _forward(block: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    if args or not (mix := mixer(block, hidden_states, options)):
        return type(block).forward(block, hidden_states, *args, **options)
    pair, batch, x = _norms(block), hidden_states.shape[:2], hidden_states.flatten(0, 1)
    norms = QKNorm(pair[0].weight, pair[1].weight, pair[0].variance_epsilon) if pair else None
    cos, sin = (each.expand(*batch, -1).flatten(0, 1) for each in options["position_embeddings"])
    projected = ops.side_by_side(x, block.q_proj, block.k_proj, block.v_proj)
    query, key, value = (each.unflatten(1, (-1, block.head_dim)) for each in projected)
    return block.o_proj(mix(*ops.rope(query, key, cos, sin, norms), value).reshape(*batch, -1)), None


def use_fused_attention(model: nn.Module) -> None:
    for module in model.modules():
        if is_stock(module, BLOCKS):
            vars(module).setdefault("forward", partial(_forward, module))
