"""Put a model's experts, routers, shared experts and dense MLPs on our kernels."""

from transformers import PreTrainedModel

from ...layers.experts import experts_modules, has_experts, kernel_activation, moe_block, use_our_experts
from ...layers.mlp import fuse_mlp
from ...layers.moe_block import mark_plain_block
from ...layers.overrides import HFModule, is_stock, override_forward
from ...layers.router import fuse_router
from ...layers.routing_replay import hook_routers
from ...layers.shared_expert import shared_expert_block_forward
from ...log import log_once
from ..fast_paths import (
    FUSED_MOE,
    FUSED_ROUTER,
    FastPaths,
    class_obstacle,
    forward_obstacle,
)
from ..specs import ModelSpec


def patch_moe(model: PreTrainedModel, spec: ModelSpec) -> FastPaths:
    use_our_experts(model)
    routers = hook_routers(model)
    if spec.class_prefix:
        _fuse_mlps(model, spec)
    activations = [kernel_activation(module) for _, module in experts_modules(model)]
    if not activations:
        return {FUSED_MOE: "its experts are not in transformers' registry"} if has_experts(model) else {}
    blocks = [moe_block(model, name) for name, _ in experts_modules(model)]
    if spec.shared_expert:
        _fuse_blocks(blocks, spec)
    elif not class_obstacle(spec.tested, blocks, spec, "SparseMoeBlock", "MoE", "MLP"):
        for block in blocks:
            mark_plain_block(block)
    return {
        FUSED_MOE: None if all(activations) else "the kernels do not fuse its activation",
        FUSED_ROUTER: class_obstacle(spec.router, routers, spec, "TopKRouter", "TopkRouter", "TextRouter")
        or forward_obstacle(fuse_router(router, str(spec.router)) for router in routers),
    }


def _fuse_mlps(model: PreTrainedModel, spec: ModelSpec) -> None:
    for module in model.modules():
        if any(is_stock(module, spec.class_prefix + suffix) for suffix in ("MLP", "TextMLP")):
            fuse_mlp(module)


def _fuse_blocks(blocks: list[HFModule], spec: ModelSpec) -> None:
    obstacle = class_obstacle(True, blocks, spec, "SparseMoeBlock", "MoE") or forward_obstacle(
        override_forward(block, shared_expert_block_forward) for block in blocks
    )
    if obstacle:
        log_once(f"The shared experts do not run beside the routed ones: {obstacle}.")
