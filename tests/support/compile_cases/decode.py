import torch

from trainer_ext.kernels.gemm.config import LayerShape
from trainer_ext.kernels.gemm.dispatch import GemmDispatcher
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.gemm.skinny import skinny_gemm
from trainer_ext.kernels.moe.act_and_mul import activate_pending
from trainer_ext.kernels.moe.decode_moe import decode_moe
from trainer_ext.kernels.operands import Activation
from trainer_ext.kernels.rms_norm import fused_add_rms_norm
from trainer_ext.kernels.rms_norm_ref import BlockOutput, Norm
from trainer_ext.kernels.rope import rope_pending
from trainer_ext.kernels.rope_ref import Rotary

from . import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, empty
from .gemm import meta_projection

QKV_WIDTHS = [4096, 512, 512]


def launch_unsorted_experts(found, format):
    up = meta_projection(EXPERTS, 2 * INTERMEDIATE, HIDDEN, format, parts=2)
    down = meta_projection(EXPERTS, HIDDEN, INTERMEDIATE, format)
    gemm = GemmDispatcher(GemmSelector(LayerShape(EXPERTS, INTERMEDIATE, 0, format), found), found)
    x = empty(1, HIDDEN)
    output = decode_moe(x, empty(1, TOP_K).long(), empty(1, TOP_K), up, down, Activation(), gemm)
    fused_add_rms_norm(x, BlockOutput(output), Norm(empty(HIDDEN), 1e-6), found)


def launch_kernels(found):
    for format in ("bf16", "fp8", "nvfp4", "mxfp4"):
        projections = [meta_projection(1, n, HIDDEN, format) for n in QKV_WIDTHS]
        projected = skinny_gemm(empty(64, HIDDEN), projections, found)
        if found.hopper:
            skinny_gemm(empty(1, HIDDEN), projections, found)
            launch_unsorted_experts(found, format)
    if found.hopper:
        from trainer_ext.kernels.gemm.hopper.skinny_mma import router_gemm

        router_gemm(empty(64, HIDDEN), empty(EXPERTS, HIDDEN), None, torch.float32)
        skinny_gemm(empty(128, HIDDEN), [meta_projection(1, 8192, HIDDEN, "bf16", rank=64)], found)
        skinny_gemm(empty(64, HIDDEN), [meta_projection(1, 24, HIDDEN, "fp8")], found)
    rope_pending(projected, QKV_WIDTHS, 128, Rotary(empty(64, 64), empty(64, 64)), [None] * 3, found)
    activate_pending(projected, Activation(), found)
