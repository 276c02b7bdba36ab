"""Fused forwards for attention modules, under a `ForwardBatch` with an attention backend.

In decode the projections are one GEMM, and the heads' norms and RoPE are one kernel.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..kernels.rms_norm_ref import Norm
from ..kernels.rope_ref import Rotary
from ..log import log_once
from ..platforms import decode_ops, norm_ops
from .forward_batch import current_batch
from .merged_linear import merged_linear, output_widths, run_linears
from .mla import keys_and_values
from .overrides import HFModule, find_submodule
from .rms_norm import frozen_norm

# The arguments that a module uses up. It passes the others on to its attention function.
OWN_ARGUMENTS = ("position_embeddings", "attention_mask", "cache", "shared_kv_states")


class Projected(NamedTuple):
    """What a module hands to attention, as [tokens, heads, head_dim], and the logits of a gate for its output."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None


@dataclass(frozen=True)
class AttentionVariant:
    """How a family's attention module differs from others, where the module itself does not show it.

    Attributes:
        project: `project_heads`, `project_gated_heads` or `project_latent`.
        window_from_config: It passes on the config's `sliding_window`, and not the module's own.
        rotary_pairs: How many pairs of a head's values RoPE rotates. None: half the width of `cos`.
    """

    project: Callable[[HFModule, Tensor, Rotary | None], Projected]
    window_from_config: bool
    rotary_pairs: int | None


def fused_attention_forward(
    module: HFModule,
    variant: AttentionVariant,
    hidden_states: Tensor,
    *args: Any,
    defer_sum: bool = False,
    **kwargs: Any,
) -> Any:
    """Attend through the batch's backend. Without one, run the family's own forward.

    With `defer_sum`, the output may be a `PendingSum`.
    """
    batch = current_batch()
    if batch is None or batch.attention is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    kwargs |= zip(_argument_names(type(module).forward), args, strict=False)
    x = hidden_states.squeeze(0)
    options = _attention_options(module, variant, kwargs)
    rotary = None
    if kwargs.get("position_embeddings") is not None:
        cos, sin = (each[0] for each in kwargs["position_embeddings"])
        num_pairs = variant.rotary_pairs or cos.shape[1] // 2
        rotary = Rotary(cos[:, :num_pairs], sin[:, :num_pairs])
        if "indexer" in module._modules:
            options["indexer_inputs"] = x.detach(), cos, sin
    query, key, value, gate = variant.project(module, x, rotary)
    output = batch.attention(module, query, key, value, options)
    if gate is not None:
        output = output * gate.sigmoid()
    output = output.flatten(1)[None]
    o_proj = find_submodule(module, "o_proj", "out_proj")
    pending = merged_linear(output, o_proj) if defer_sum else None
    return pending or o_proj(output), None


@cache
def _argument_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the arguments that a class's forward takes after the hidden states."""
    return tuple(inspect.signature(forward).parameters)[2:]


def shares_keys_and_values(module: HFModule) -> bool:
    """Return whether this is an attention module that reads another layer's keys and values, or keeps them for one."""
    takes_part = vars(module).get("is_kv_shared_layer") or vars(module).get("store_full_length_kv")
    return bool(takes_part and module.config.num_kv_shared_layers)


def _attention_options(module: HFModule, variant: AttentionVariant, kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in kwargs.items() if name not in OWN_ARGUMENTS}
    options["scaling"] = module.scaling
    options["dropout"] = vars(module).get("attention_dropout", 0.0) if module.training else 0.0
    if variant.window_from_config:
        options["sliding_window"] = getattr(module.config, "sliding_window", None)
    elif "sliding_window" in vars(module):
        options["sliding_window"] = module.sliding_window
    if "sinks" in module._parameters:
        options["s_aux"] = module.sinks
    return options


def project_heads(module: HFModule, x: Tensor, rotary: Rotary | None) -> Projected:
    """Project `x` [tokens, hidden] to heads. A module with no `v_proj` takes its values from `k_proj`."""
    norms = _head_norms(module)
    branches = [module.q_proj, module.k_proj] + ([] if module.v_proj is None else [module.v_proj])
    limit = getattr(module.config, "clip_qkv", None)
    if norms[0] is not None and len(norms[0].weight) > module.head_dim:
        # These norms span all the heads of a token.
        for index in range(2):
            branches[index] = partial(_chain, (branches[index], norms[index]))
            norms[index] = None
    elif rotary and not limit and (fused := _project_and_rope(x, branches, module.head_dim, norms, rotary)):
        return fused
    projected = run_linears(x, *branches)
    if limit:
        projected = [each.clamp(-limit, limit) for each in projected]
    heads = [each.unflatten(1, (-1, module.head_dim)) for each in (*projected[:2], projected[-1])]
    return Projected(*_norm_and_rope(heads, norms, rotary))


def _project_and_rope(
    x: Tensor, layers: list[HFModule], head_dim: int, modules: list[HFModule], rotary: Rotary
) -> Projected | None:
    """Run one GEMM, whose partial sums the RoPE kernel adds up. None if the layers or the norms do not allow that."""
    norms = [None if module is None else frozen_norm(module) for module in modules]
    if norms.count(None) != modules.count(None) or not (projected := merged_linear(x, *layers)):
        return None
    return Projected(*decode_ops.rope(projected, output_widths(*layers), head_dim, rotary, norms))


def project_gated_heads(module: HFModule, x: Tensor, rotary: Rotary | None) -> Projected:
    """Project `x` [tokens, hidden] to heads, where `q_proj` gives each head's query and then its gate."""
    query_and_gate, *others = run_linears(x, module.q_proj, module.k_proj, module.v_proj)
    query, gate = query_and_gate.unflatten(1, (-1, 2 * module.head_dim)).chunk(2, -1)
    heads = [query, *(each.unflatten(1, (-1, module.head_dim)) for each in others)]
    query, key, value = _norm_and_rope(heads, _head_norms(module), rotary)
    return Projected(query, key, value, gate)


def project_latent(module: HFModule, x: Tensor, rotary: Rotary | None) -> Projected:
    """Project `x` [tokens, hidden] as MLA does. The latent's norm shares a kernel with RoPE."""
    assert rotary is not None
    query, compressed = run_linears(x, module.q_proj or module.q_a_proj, module.kv_a_proj_with_mqa)
    if module.q_proj is None:
        query = module.q_b_proj(module.q_a_layernorm(query))
    latent, rope_key = compressed[:, None].split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
    query, rope_key, latent = _norm_and_rope(
        [query.unflatten(1, (-1, module.qk_head_dim)), rope_key, latent],
        [None, None, module.kv_a_layernorm],
        rotary._replace(interleaved=bool(module.config.rope_interleave), at_end=True),
    )
    return Projected(query, *keys_and_values(module, latent, rope_key))


def _head_norms(module: HFModule) -> list[HFModule]:
    """Return the norms of the query, the key and the value, with None for each that it lacks."""
    return [find_submodule(module, f"{part}_norm", f"{part}_layernorm") for part in "qkv"]


def _chain(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    for module in modules:
        x = module(x)
    return x


def _norm_and_rope(heads: list[Tensor], modules: list[HFModule], rotary: Rotary | None) -> Sequence[Tensor]:
    """Apply each one's norm module, if it has one, to query, key and value, and then RoPE to the first two."""
    if rotary is None:
        return [x if module is None else module(x) for x, module in zip(heads, modules, strict=True)]
    norms: list[Norm | None] = [None if module is None else frozen_norm(module) for module in modules]
    for index, module in enumerate(modules):
        if module is not None and norms[index] is None:
            log_once("QK norm and RoPE are not fused, because the norms are trained, adapted or hooked.")
            heads[index] = module(heads[index])
    if norms[2] is None:
        return *norm_ops.rope(heads[:2], rotary, norms[:2]), heads[2]
    return norm_ops.rope(heads, rotary, norms)
