"""Launch the experts' up and down projections over sorted tokens.

In a small batch both are short, so the end of one and the start of the other would leave memory idle for much of
the time. On Hopper they therefore overlap. The down projection's LoRA shrink runs beside the up GEMM, the down GEMM
takes each SM that the up GEMM leaves, and both wait only for the expert that they are about to read.
"""

from collections.abc import Callable

from torch import Tensor

from ..gemm.config import DOWN, UP
from ..gemm.dispatch import GemmDispatcher, GemmOutput, begin_gemm
from ..gemm.hopper.support import leaves_room_for_shrink
from ..gemm.ready_counters import NO_COUNTERS, ReadyCounters
from ..operands import Activation, Projection
from .permute import SortedTokens

# With fewer, the up projection is little more than one wave of tiles, and an early start only delays its last ones.
MIN_TOKENS_FOR_OVERLAP = 8


def begin_projections(
    x: Tensor,
    sorted_tokens: SortedTokens,
    up: Projection,
    down: Projection,
    activation: Activation,
    gemm: GemmDispatcher,
    save_for_backward: bool = False,
) -> tuple[GemmOutput, GemmOutput, Callable[[], None]]:
    """Launch all but the down GEMM. Return both projections' outputs, and the call that launches that GEMM."""
    m = len(sorted_tokens.sorted_ids)
    up_role = gemm.role_for(UP, up)
    down_role = gemm.role_for(DOWN, down)
    up_config = gemm.select(up_role, m, x.dtype, up, activation)
    down_config = gemm.select(down_role, m, x.dtype, down)
    up_ready = down_ready = NO_COUNTERS
    down_tokens = sorted_tokens
    has_room = leaves_room_for_shrink(up_config) and leaves_room_for_shrink(down_config)
    # In W8A8, the activations' quantization stands between the two.
    if len(x) >= MIN_TOKENS_FOR_OVERLAP and has_room and not down_role.w8a8:
        hidden_ready, shrunk_ready, tile_counter = sorted_tokens.overlap_counters
        up_ready = ReadyCounters(out=hidden_ready)
        down_ready = ReadyCounters(x=hidden_ready, lora_shrunk=shrunk_ready)
        down_tokens = sorted_tokens._replace(tile_counter=tile_counter)
    info = gemm.device_info
    up_output, finish_up = begin_gemm(
        up_role, x, up, sorted_tokens, up_config, info, activation, save_for_backward, up_ready
    )
    finish_up()
    # The down projection writes while the up projection still runs. It gets other memory, as `finish_up` holds that.
    down_output, finish_down = begin_gemm(
        down_role, up_output.out, down, down_tokens, down_config, info, None, save_for_backward, down_ready
    )
    return up_output, down_output, finish_down
