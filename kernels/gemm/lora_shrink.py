"""Choose the launch of a LoRA shrink that is not fused into its GEMM. It runs on the grouped kernel."""

from typing import NamedTuple

from .config import MAX_BLOCK_R, GemmConfig, lora_block_r
from .hopper.support import leaves_room_for_shrink

# Three stages of this size fit in 64 KiB, the least shared memory of any GPU that the capability table lists.
MAX_STAGE_BYTES = 20 * 1024
MAX_SMALL_ROWS = 24  # Up to this many rows an expert, the shrink beside a small Hopper tile takes 16 at a time.


class ShrinkLaunch(NamedTuple):
    config: GemmConfig
    max_registers: int | None = None  # For each thread.


# It fits into what two Hopper programs of 16 rows leave of an SM, with 48 KiB of shared memory.
SMALL_SHRINK = ShrinkLaunch(GemmConfig(16, 16, 256, num_warps=4, num_stages=4), max_registers=80)


def shrink_launch(
    main: GemmConfig, rank: int, itemsize: int, rows_per_expert: float = 0, dense: bool = True
) -> ShrinkLaunch:
    """Choose the launch for a GEMM with the config `main`.

    Few programs run it, so each keeps as many loads in flight as shared memory holds.
    """
    has_few_rows = rows_per_expert <= MAX_SMALL_ROWS
    if not dense and has_few_rows and leaves_room_for_shrink(main):
        return SMALL_SHRINK
    block_n = 64 if rank > MAX_BLOCK_R else lora_block_r(rank)
    if main.kernel == "hopper" and main.block_m <= 64 and rank <= 16:
        # It runs beside a GEMM that saturates memory, which makes every load slow, so it takes few and deep steps.
        block_m, block_k = (32, 256) if main.block_m == 32 and not has_few_rows else (16, 512)
    else:
        block_m = min(main.block_m, 64)
        max_block_k = MAX_STAGE_BYTES // ((block_m + block_n) * itemsize)
        block_k = 1 << (max_block_k.bit_length() - 1)  # Rounded down to a power of 2.
    return ShrinkLaunch(GemmConfig(block_m, block_n, block_k, num_warps=4, num_stages=3))
