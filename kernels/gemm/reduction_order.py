"""The kernels and tiles with which a forward GEMM gives a row the same bits at every M.

On Hopper, a 16-bit MMA adds 16 values of K at a time to an fp32 accumulator, whichever instruction and tile it has and
whichever operand comes first. So the bits depend only on the order in which a kernel walks K, and on its epilogue.
"""

from dataclasses import replace

from ..operands import DeviceInfo
from ..quant.quant_ref import ACTIVATION_GROUP_SIZE
from .config import GemmConfig, GemmProblem, Kernel
from .hopper import support as hopper

# `fp4_dot` takes every fourth column of a step at a time, so its order depends on the step. This is the smallest.
FP4_BLOCK_K = 64
# Under swap-AB, narrower tiles or fewer warps take `mma.sync`, which sums FP8 products more exactly than WGMMA does.
MIN_WGMMA_BLOCK_N = 64
MIN_WGMMA_WARPS = 4


def invariant_kernel(problem: GemmProblem, device_info: DeviceInfo) -> Kernel:
    """Return a kernel that does not depend on M and does not split K."""
    return "hopper" if device_info.hopper and hopper.supports(problem) else "grouped"


def in_fixed_order(config: GemmConfig, problem: GemmProblem) -> GemmConfig:
    """Return the config that is nearest to `config` and sums in the fixed order."""
    if config.kernel == "hopper":
        return hopper.hopper_config(32, 128, 128, 3) if hopper.reorders_k(config) else config
    if config.kernel != "grouped":
        return config
    if problem.role.w8a8:
        return replace(
            config,
            block_n=max(config.block_n, MIN_WGMMA_BLOCK_N),
            block_k=ACTIVATION_GROUP_SIZE,
            num_warps=max(config.num_warps, MIN_WGMMA_WARPS),
            swap_ab=True,
        )
    if problem.weight_format in ("nvfp4", "mxfp4"):
        # More stages keep as many bytes in flight.
        num_stages = 1 + (config.num_stages - 1) * max(1, config.block_k // FP4_BLOCK_K)
        return replace(config, block_k=FP4_BLOCK_K, num_stages=num_stages, swap_ab=True)
    return config
