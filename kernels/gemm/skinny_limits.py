"""Which of decode's GEMMs the skinny GEMM takes from the selector. This needs no Triton, so that `doctor` can ask."""

from ..operands import DeviceInfo
from .config import GemmProblem
from .hopper import support as hopper

MAX_ROWS = 128
MAX_REGISTER_ROWS = 8
MAX_EXPERT_TOKENS = 2
MAX_RANK = 64


def max_decode_tokens(problem: GemmProblem, device_info: DeviceInfo) -> int:
    """Return up to how many tokens a decode step runs this forward GEMM as a skinny one."""
    if problem.rank > MAX_RANK:
        return 0
    if problem.role.dense:
        return MAX_ROWS
    return MAX_EXPERT_TOKENS if device_info.hopper and hopper.supports(problem) else 0
