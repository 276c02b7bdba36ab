"""What the streaming matmul's producer and consumers share: layouts, the step to the ring's next stage, and SiLU."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

meet = getattr(gl, "barrier", None) or gl.thread_barrier  # Renamed after Triton 3.6.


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


@gluon.jit
def silu(gate):
    """Without the care for subnormals, which would take most of the instructions."""
    return gate * gl.inline_asm_elementwise(
        "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }", "=f,f",
        [gate * -1.4426950408889634], gl.float32, is_pure=True, pack=1,
    )  # fmt: skip
