"""`patch_model`: put a loaded model on our layers, as far as its `ModelSpec` allows."""

import logging

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from ..kernels.operands import Activation
from ..layers.attention import fused_attention_forward
from ..layers.decoder_layer import decoder_layer_forward
from ..layers.experts import experts_modules, has_experts, use_our_experts
from ..layers.linear import use_our_linears
from ..layers.lora import set_dense_dropout, use_our_lora
from ..layers.mla import allow_latent_cache
from ..layers.overrides import HFModule, can_bypass, is_stock, override_forward
from ..layers.recompute import recompute_with_batch
from ..layers.rms_norm import RMSNorm
from ..layers.router import fuse_router
from ..layers.routing_replay import hook_routers
from ..log import log_once
from .inspection import attention_obstacle, base_model, decoder_layers
from .specs import ModelSpec, common_rms_norm, spec_of

FUSED_MOE = "fused MoE"
PAGED_KV_CACHE = "paged KV cache"
LATENT_KV_CACHE = "latent KV cache"
PACKED_UPDATE = "packed update"
FUSED_ROPE = "fused QK norm + RoPE"
FUSED_ROUTER = "fused router"
FUSED_ADD_NORM = "fused add + RMSNorm"
PIECEWISE_GRAPHS = "piecewise CUDA graphs"
NOT_BUILT = "not built for this family"

# For each fast path that could apply to a model: None if it has it, and otherwise why not.
FastPaths = dict[str, str | None]


def patch_model(model: PreTrainedModel | PeftModel, dense_dropout: float = 0.0) -> FastPaths:
    """Apply every fast path that the model can take, and log them. Doing it again changes nothing."""
    base = base_model(model)
    paths = apply_fast_paths(base)
    if dense_dropout:
        set_dense_dropout(base, model.active_adapter, dense_dropout)
    level = logging.WARNING if any(paths.values()) else logging.INFO
    log_once(f"Fast paths of {type(base).__name__}: {describe_fast_paths(paths)}", level)
    return paths


def apply_fast_paths(model: PreTrainedModel) -> FastPaths:
    """Patch a transformers model, which may be on the meta device, and return what was applied."""
    spec = spec_of(model.config)
    paths: FastPaths = {}
    use_our_experts(model, fused_activation)
    use_our_linears(model)
    use_our_lora(model)
    _use_our_norms(model)
    recompute_with_batch(model)
    routers = hook_routers(model)
    if routers:
        fused = all(fused_activation(module) for _, module in experts_modules(model))
        paths[FUSED_MOE] = None if fused else "the kernels do not fuse its activation"
    elif has_experts(model):
        paths[FUSED_MOE] = "its experts are not in transformers' registry"

    paths[PAGED_KV_CACHE] = attention_obstacle(model)
    paths[PACKED_UPDATE] = paths[PAGED_KV_CACHE] or ("its attention has sinks" if spec.attention_sinks else None)
    layers = decoder_layers(model)
    attention: list[HFModule] = [getattr(layer, "self_attn", None) for layer in layers]
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        paths[LATENT_KV_CACHE] = _class_obstacle(spec.mla, attention, spec, "Attention")
        for module in () if paths[LATENT_KV_CACHE] else attention:
            allow_latent_cache(module)
    paths[FUSED_ROPE] = _class_obstacle(spec.fused_attention, attention, spec, "Attention") or _forward_obstacle(
        [override_forward(module, fused_attention_forward, spec.window_from_config) for module in attention]
    )
    if routers:
        paths[FUSED_ROUTER] = _class_obstacle(spec.fused_router, routers, spec, "TopKRouter") or _forward_obstacle(
            [fuse_router(router, fp32_weights=spec.fused_router == "fp32") for router in routers]
        )
    for path, built in ((FUSED_ADD_NORM, spec.fused_add_norm), (PIECEWISE_GRAPHS, spec.piecewise_graphs)):
        paths[path] = _class_obstacle(built, layers, spec, "DecoderLayer") or _forward_obstacle(
            [override_forward(layer, decoder_layer_forward) for layer in layers]
        )
    return paths


def describe_fast_paths(paths: FastPaths) -> str:
    """Return a sentence with the paths that apply, and one with the others by reason."""
    by_reason: dict[str | None, list[str]] = {}
    for path, reason in paths.items():
        by_reason.setdefault(reason, []).append(path)
    text = f"{', '.join(by_reason.pop(None, ['none']))}."
    missing = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
    return f"{text} Off: {missing}." if missing else text


def fused_activation(module: HFModule) -> Activation | None:
    """Return an experts module's activation if the kernels fuse it. A family's own gate is never taken for SwiGLU."""
    activation = getattr(module, "act_fn", None)
    if module.has_post_expert_norm:
        return None
    if not module.has_gate:
        return Activation("relu2") if type(activation).__name__ == "ReLUSquaredActivation" else None
    gate = type(module)._apply_gate
    if gate is moe._default_apply_gate:
        return Activation("swiglu") if isinstance(activation, nn.SiLU | SiLUActivation) else None
    spec = spec_of(module.config)
    if spec.clamped_swiglu and gate.__qualname__ == f"{spec.class_prefix}Experts._apply_gate":
        return Activation("clamped", float(module.alpha), float(module.limit))
    return None


def _class_obstacle(built: object, modules: list[HFModule], spec: ModelSpec, class_suffix: str) -> str | None:
    if not built:
        return NOT_BUILT
    if not (modules and all(is_stock(module, spec.class_prefix + class_suffix) for module in modules)):
        return f"its modules are not transformers' own {spec.class_prefix}{class_suffix}"
    return None


def _forward_obstacle(overridden: list[bool]) -> str | None:
    return None if all(overridden) else "its modules already have another forward"


def _use_our_norms(model: nn.Module) -> None:
    """Replace each copy of the common RMSNorm. Some families change their copy, so identical code is the test."""
    common = common_rms_norm().forward.__code__
    for name, module in list(model.named_modules()):
        if not type(module).__name__.endswith("RMSNorm") or isinstance(module, RMSNorm):
            continue
        code = type(module).forward.__code__
        same = all(getattr(code, part) == getattr(common, part) for part in ("co_code", "co_names", "co_consts"))
        if not same or module.weight.ndim != 1:
            continue
        if not can_bypass(module) or hasattr(module, "_hf_hook"):
            log_once("Some RMSNorms are not fused, because they have hooks or another forward.")
        else:
            model.set_submodule(name, RMSNorm(module.weight, module.variance_epsilon))
