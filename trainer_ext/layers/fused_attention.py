"""A forward with fewer kernels for the common attention block. It runs only where rows lie end to end."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..backends import ops
from ..kernels.rotary import Norms
from .dense import RMSNorm

# Projections, an optional norm per head, and the rotary embedding over the whole head. Each is tested against stock.
BLOCKS = {"Qwen3MoeAttention", "GraniteMoeAttention", "MixtralAttention", "LlamaAttention"}


def _forward(block: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    pair = [block.q_norm, block.k_norm] if "q_norm" in block._modules else []
    if args or "attend" not in options or any(type(norm) is not RMSNorm or norm.weight.requires_grad for norm in pair):
        return type(block).forward(block, hidden_states, *args, **options)
    norms = Norms(pair[0].weight, pair[1].weight, pair[0].variance_epsilon) if pair else None
    attend, (cos, sin), x = options.pop("attend"), options.pop("position_embeddings"), hidden_states[0]
    projected = ops.side_by_side(x, block.q_proj, block.k_proj, block.v_proj)
    query, key, value = (each.unflatten(1, (-1, block.head_dim)) for each in projected)
    options["scaling"], options["dropout"] = block.scaling, block.attention_dropout if block.training else 0.0
    if type(block).__name__ in ("Qwen3MoeAttention", "MixtralAttention"):
        options["sliding_window"] = getattr(block.config, "sliding_window", None)
    mixed = attend(block, *ops.rotate(query, key, cos[0], sin[0], norms), value, options)
    return block.o_proj(mixed.flatten(1))[None], None


def use_fused_attention(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in BLOCKS and kind.__module__.startswith("transformers.models."):
            vars(module).setdefault("forward", partial(_forward, module))
