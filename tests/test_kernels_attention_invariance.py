"""Under `batch_invariant`, a query's attention has the same bits whether it is trained on, prefilled or decoded."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from support.attention import expected, scattered_pool
from support.kernel_cases import DEVICE, DEVICE_INFO, TOLERANCE, relative_error

from trainer_ext.kernels.attention.kv_cache import BLOCK_SIZE, MAX_CASCADE_GROUP, AttentionMetadata, LayerCacheSpec
from trainer_ext.kernels.attention.tiles import varlen_tiles
from trainer_ext.kernels.attention.varlen import VarlenMetadata

pytest.importorskip("triton")
from trainer_ext.kernels.attention import flash, paged, splits

# Rounding to 16 bits hides most differences, so only a GPU's many results can show them in bf16.
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
as_int = partial(torch.tensor, dtype=torch.int32, device=DEVICE)


@pytest.fixture(autouse=True)
def dots_ignore_a_rows_place(monkeypatch):
    """Tensor cores do. The interpreter's BLAS does not, so it computes in fp64, where rounding hides that."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, acc, *precision):
        return TensorHandle((a.data.astype(float) @ b.data + acc.data).astype(acc.data.dtype), acc.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@dataclass
class Sequence:
    """One sequence, and the ways in which its queries can attend. `compared` are the positions that are decoded."""

    length: int
    compared: list[int]
    batch_sizes: tuple[int, ...]
    heads: tuple[int, int] = (2, 1)
    dims: tuple[int, int] = (24, 16)
    has_sinks: bool = False
    options: dict = field(default_factory=dict)
    batch_invariant: bool = True

    def draw(self):
        shapes = (self.heads[0], self.dims[0]), (self.heads[1], self.dims[0]), (self.heads[1], self.dims[1])
        self.qkv = [torch.randn(self.length, *shape, device=DEVICE) for shape in shapes]
        self.qkv[0] *= (48 / self.dims[0]) ** 0.5
        self.qkv = [each.to(DTYPE) for each in self.qkv]
        self.sinks = torch.randn(self.heads[0], device=DEVICE).to(DTYPE) if self.has_sinks else None
        self.layer = LayerCacheSpec(0, self.heads[1], *self.dims, DTYPE)
        self.pool, self.table = scattered_pool(self.layer.nbytes, -(-self.length // 256) * 16)
        return self

    def trained(self, qkv, lengths, prefixes):
        tiles = varlen_tiles(max(self.dims), DTYPE.itemsize, DEVICE_INFO, self.batch_invariant)
        metadata = VarlenMetadata.build(lengths, prefixes, DEVICE)
        options = {"sinks": self.sinks, "batch_invariant": self.batch_invariant, **self.options}
        return flash.flash_attention(*qkv, metadata, 0.2, tiles=tiles, **options)

    def trained_with_a_shared_prompt(self, prompt_len):
        """Another completion of the prompt lies between the two parts."""
        qkv = [torch.cat([each[:prompt_len], each[:19], each[prompt_len:]]) for each in self.qkv]
        out = self.trained(qkv, [prompt_len, 19, self.length - prompt_len], [None, 0, 0])
        return torch.cat([out[:prompt_len], out[prompt_len + 19 :]])

    def over_the_cache(self, positions, metadata):
        options = {"sinks": self.sinks, "batch_invariant": self.batch_invariant, **self.options}
        qkv = [each[positions] for each in self.qkv]
        return paged.paged_attention(*qkv, self.pool, self.layer, metadata, 0.2, device_info=DEVICE_INFO, **options)

    def prefilled(self, *cuts):
        """Each chunk finds those before it in the cache, as after a prefix-cache hit."""
        chunks = []
        for start, end in pairwise([0, *cuts, self.length]):
            metadata = AttentionMetadata(self.table[None], as_int([end]), as_int([0, end - start]), max(2, end - start))
            chunks.append(self.over_the_cache(slice(start, end), metadata))
        return torch.cat(chunks)

    def decoded(self, batch_size, cascade):
        """The rows of a step are positions of this sequence, as when a prefill is piggybacked."""
        steps = []
        for positions in torch.tensor(self.compared).split(batch_size):
            size = len(positions)
            runs = positions.split(MAX_CASCADE_GROUP - 1)
            metadata = AttentionMetadata(
                self.table.repeat(size, 1), (positions + 1).to(DEVICE, torch.int32), as_int(range(size + 1)), 1
            )
            if cascade:
                groups = as_int(list(zip(accumulate(map(len, runs), initial=0), map(len, runs), strict=False)))
                prefix_lens = as_int([int(run[0]) for run in runs for _ in run])
                metadata = replace(metadata, cascade_groups=groups, prefix_lens=prefix_lens)
            steps.append(self.over_the_cache(positions.to(DEVICE), replace(metadata, independent_rows=size == 1)))
        return torch.cat(steps)

    def differences(self):
        """Return, for each way, how many values differ from those of the sequence when it is trained on alone."""
        alone = self.trained(self.qkv, [self.length], [None])
        first_group = self.qkv[0][:, : self.heads[0] // self.heads[1]], self.qkv[1][:, :1], self.qkv[2][:, :1]
        count = first_group[0].shape[1]
        wanted = expected(
            *(each[:1400] for each in first_group),
            sinks=None if self.sinks is None else self.sinks[:count],
            **self.options,
        )
        assert relative_error(alone[:1400, :count], wanted) < TOLERANCE[DTYPE]
        results = {
            "shared prompt": (self.trained_with_a_shared_prompt(self.length // 3), alone),
            "chunked prefill": (self.prefilled(1, 70, self.length - 37), alone),
        }
        for size in self.batch_sizes:
            for cascade in (False, True):
                results[f"decode {size} {cascade=}"] = self.decoded(size, cascade), alone[self.compared]
        return {name: int((actual != wanted).sum()) for name, (actual, wanted) in results.items()}


SMALL = {
    "plain": Sequence(300, [0, 64, 127, 128, 255, 256, 299], (1, 7)),
    "sliding": Sequence(
        300, [5, 129, 199, 200, 262, 263, 299], (7,), has_sinks=True, options={"window": 72, "softcap": 3.0}
    ),
}
LONGER_SPLITS = Sequence(1300, [1023, 1024, 1152, 1279, 1280, 1299], (3,), heads=(1, 1))
LONG = 4600, [*range(0, 4000, 23), *range(4000, 4600)], (1, 8, 64, 160, 512)
REAL = {
    "qwen3": Sequence(*LONG, (32, 4), (128, 128)),
    "mixtral": Sequence(*LONG, (32, 8), (128, 128), options={"window": 4096}),
    "gpt-oss": Sequence(*LONG, (64, 8), (64, 64), has_sinks=True),
    "gpt-oss sliding": Sequence(*LONG, (64, 8), (64, 64), has_sinks=True, options={"window": 128}),
    "gemma sliding": Sequence(*LONG, (16, 8), (256, 256), options={"window": 1024, "softcap": 5.0}),
    "gemma global": Sequence(*LONG, (16, 2), (512, 512)),
    "qwen3.5": Sequence(*LONG, (16, 2), (256, 256)),
    "expanded mla": Sequence(*LONG, (16, 16), (192, 128)),
}
on_hopper = pytest.mark.skipif(DEVICE.type != "cpu" and not DEVICE_INFO.hopper, reason="the mode needs Hopper")


@on_hopper
@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in SMALL.items()),
        pytest.param(LONGER_SPLITS, id="longer splits", marks=pytest.mark.slow),
        *(pytest.param(case, id=name, marks=pytest.mark.gpu) for name, case in REAL.items()),
    ],
)
def test_every_way_gives_the_same_bits(case, monkeypatch):
    monkeypatch.setattr("trainer_ext.kernels.attention.tiles.MIN_CASCADE_WINDOW", 0)
    differences = replace(case).draw().differences()
    assert differences == dict.fromkeys(differences, 0)


@pytest.mark.parametrize(
    "case", [SMALL["plain"], pytest.param(REAL["qwen3"], marks=pytest.mark.gpu)], ids=["small", "qwen3"]
)
def test_without_the_mode_decode_depends_on_its_batch_and_differs_from_the_update(case):
    sequence = replace(case, compared=case.compared[-3:], batch_invariant=False).draw()
    trained = sequence.trained(sequence.qkv, [sequence.length], [None])[sequence.compared]
    sequence.prefilled()
    alone = sequence.decoded(1, cascade=False)
    assert not torch.equal(alone, trained)
    assert not torch.equal(alone, sequence.decoded(8, cascade=True))


@on_hopper
@pytest.mark.gpu
def test_the_gradients_repeat():
    sequence = replace(REAL["qwen3"], has_sinks=True).draw()
    inputs = [each.requires_grad_() for each in (*sequence.qkv, sequence.sinks)]
    grad = torch.randn_like(sequence.qkv[0])
    first, *others = (torch.autograd.grad(sequence.trained_with_a_shared_prompt(512), inputs, grad) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_decode_has_room_for_every_fixed_split():
    counts = [splits.num_fixed_splits(keys) for keys in (1, 128, 129, 1024, 1025, 1280, 1281, 2048, 2048 * BLOCK_SIZE)]
    assert counts == [1, 1, 2, 8, 9, 9, 10, 12, 28]
