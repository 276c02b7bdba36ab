"""What the streaming matmul's producer and consumers share: layouts, and the step to the ring's next stage."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def swizzled(columns, bits, rank=2):
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.constexpr_function
def by_rows(columns, bits):
    """Each thread moves 16 bytes of a row."""
    lanes = min(32, columns * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def instruction(text: gl.constexpr):
    gl.inline_asm_elementwise(text + " // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def advance(stage, phase, STAGES: gl.constexpr):
    last = stage == STAGES - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)
