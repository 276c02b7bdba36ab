"""What the streaming matmul's producer and consumers share: layouts, the handling of the ring's stages, and SiLU."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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
def release(ring, adapter, stage, start, K):
    """Give a stage back to the producer. The adapter's tiles come with the last, which is held until they are used."""
    meet()
    mbarrier.arrive(ring[4].index(stage), pred=start + ring[1].shape[2] * len(adapter) // 2 < K)


@gluon.jit
def release_held(ring, stage):
    """The one before `stage`."""
    meet()
    mbarrier.arrive(ring[4].index(gl.where(stage == 0, ring[1].shape[0], stage) - 1))


@gluon.jit
def silu(gate):
    """Without the care for subnormals, which would take most of the instructions."""
    return gate * gl.inline_asm_elementwise(
        "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }", "=f,f",
        [gate * -1.4426950408889634], gl.float32, is_pure=True, pack=1,
    )  # fmt: skip
