"""Paged attention, against attention in fp64."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from support.attention import SCALE, expected, largest_allocation, scattered_pool
from support.kernel_cases import DEVICE, DEVICE_INFO, DTYPES, H100_INFO, TOLERANCE, relative_error

from trainer_ext.kernels.attention import paged_ref, tiles
from trainer_ext.kernels.attention.kv_cache import AttentionMetadata, KVCachePool, LayerCacheSpec

pytest.importorskip("triton")
from trainer_ext.kernels.attention import paged

kernel = partial(paged.paged_attention, device_info=DEVICE_INFO)
both = pytest.mark.parametrize("attention", [kernel, paged_ref.paged_attention], ids=["triton", "reference"])
as_int = partial(torch.tensor, dtype=torch.int32, device=DEVICE)


def prefill_then_decode(attention, dtype, cache_dtype=None, dims=(24, 16), heads=(6, 2), is_mla=False, **options):
    """The worst error over two prefill chunks and a decode step, for sequences of 150 and 21 tokens."""
    layer = LayerCacheSpec(64, heads[1], *dims, cache_dtype or dtype, is_mla)
    pool, ids = scattered_pool(64 + layer.nbytes, 24)
    shapes = (heads[0], sum(dims) if is_mla else dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    sequences = [[torch.randn(length, *shape, device=DEVICE).to(dtype) for shape in shapes] for length in (150, 21)]
    wanted = [expected(q, torch.cat([k, v], 2) if is_mla else k, v, **options) for q, k, v in sequences]
    worst = 0
    for spans in ([(0, 70), (0, 3)], [(70, 149), (3, 20)], [(149, 150), (20, 21)]):
        new = [end - start for start, end in spans]
        seq_lens = as_int([end for _, end in spans])
        metadata = AttentionMetadata(
            ids.view(2, 12), seq_lens, as_int([0, *accumulate(new)]), max(new), independent_rows=True
        )
        pieces = [[each[slice(*span)] for each in (*qkv, out)] for qkv, out, span in zip(sequences, wanted, spans)]  # noqa: B905
        *inputs, outputs = map(torch.cat, zip(*pieces, strict=True))
        actual = attention(*inputs, pool, layer, metadata, SCALE, **options)
        assert actual.isfinite().all()
        worst = max(worst, relative_error(actual, outputs))
    return worst


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(24, 16), (16, 16)])
def test_paged_attention(attention, dtype, dims, monkeypatch):
    monkeypatch.setattr(paged_ref, "QUERY_CHUNK", 32)
    assert prefill_then_decode(attention, dtype, dims=dims) < TOLERANCE[dtype]


@both
def test_sliding_window_and_sinks(attention):
    assert prefill_then_decode(attention, torch.float32, window=9, sinks=torch.randn(6, device=DEVICE)) < 1e-5


@both
def test_a_logit_cap_spares_the_sinks(attention):
    assert prefill_then_decode(attention, torch.float32, softcap=1.5, sinks=torch.randn(6, device=DEVICE)) < 1e-5


@both
def test_mla(attention):
    assert prefill_then_decode(attention, torch.float32, is_mla=True) < 1e-5


def cascade_decode(dtype, window, dims=(24, 16), heads=(6, 2), independent_rows=False):
    """The error of a step in which sequences 1 to 3 are a group over 291 tokens, and sequence 0 is in no group."""
    layer = LayerCacheSpec(0, heads[1], *dims, dtype)
    pool, ids = scattered_pool(layer.nbytes, 26)
    table = torch.cat([ids[:18].expand(4, -1), ids[18:].view(4, 2)], 1)
    lengths = [300, 292, 320, 293]
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    sequences = [[torch.randn(length, *shape, device=DEVICE).to(dtype) for shape in shapes] for length in lengths]
    for index, (qkv, length) in enumerate(zip(sequences, lengths, strict=True)):
        for own, first in zip(qkv, sequences[0], strict=True):
            own[:291] = first[:291]
        alone = AttentionMetadata(table[index, None], as_int([length - 1]), as_int([0, length - 1]), length - 1)
        paged_ref.paged_attention(*(each[:-1] for each in qkv), pool, layer, alone, SCALE)
    table[2:, :18] = table[0, 19]  # Only the group's first sequence can now lead to the prefix.
    groups = as_int([[1, 3], [0, 0]])
    metadata = AttentionMetadata(
        table, as_int(lengths), as_int(range(5)), 1, groups, as_int([0, 291, 291, 291]), independent_rows
    )
    last = [torch.stack([qkv[part][-1] for qkv in sequences]) for part in range(3)]
    sinks = torch.randn(heads[0], device=DEVICE)
    actual = kernel(*last, pool, layer, metadata, SCALE, window, sinks)
    return relative_error(actual, torch.stack([expected(*qkv, window, sinks)[-1] for qkv in sequences]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("max_small_batch", [64, 0])
def test_cascade_attention(dtype, max_small_batch, monkeypatch):
    monkeypatch.setattr(paged, "MAX_SMALL_BATCH_MERGE", max_small_batch)
    assert cascade_decode(dtype, None, independent_rows=bool(max_small_batch)) < TOLERANCE[dtype]


# Three programs read the prefix. The windows begin in the first, on both sides of the second's end, and past them all.
@pytest.mark.parametrize("window", [300, 50, 20])
def test_cascade_attention_under_a_window(window, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_CASCADE_WINDOW", 0)
    assert cascade_decode(torch.float32, window) < 1e-5


def test_hoppers_tiles_read_a_prefix_once_under_a_long_window_and_a_latent_once_for_all_heads():
    sliding = LayerCacheSpec(0, 8, 256, 256, torch.bfloat16)
    assert tiles.paged_tiles(sliding, 2, 2, 64, 1024, H100_INFO).prefix
    assert not tiles.paged_tiles(sliding, 2, 2, 64, 128, H100_INFO).prefix
    latent = LayerCacheSpec(0, 1, 64, 512, torch.bfloat16, is_mla=True)
    assert tiles.paged_tiles(latent, 20, 2, 64, None, H100_INFO).own.outer >= 20


def test_an_fp8_cache_in_the_reference():
    assert 1e-2 < prefill_then_decode(paged_ref.paged_attention, torch.float32, torch.float8_e4m3fn) < 5e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dims": (128, 128)}, 1e-2),
        ({"dims": (128, 128), "cache_dtype": torch.float8_e4m3fn}, 8e-2),
        ({"dims": (64, 512), "heads": (20, 1), "is_mla": True}, 1e-2),
        ({"dims": (64, 512), "heads": (20, 1), "is_mla": True, "cache_dtype": torch.float8_e4m3fn}, 0.1),
        ({"dims": (256, 256), "heads": (4, 2), "window": 40}, 1e-2),
        ({"dims": (512, 512), "heads": (16, 2), "softcap": 5.0}, 1e-2),
    ],
)
def test_real_head_sizes(options, tolerance):
    assert prefill_then_decode(kernel, torch.bfloat16, **options) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "heads", "window"), [(256, (16, 8), 512), (512, (16, 2), None), (128, (32, 2), None), (64, (64, 8), None)]
)
def test_cascade_attention_at_real_head_sizes(dim, heads, window):
    layer = LayerCacheSpec(0, heads[1], dim, dim, torch.bfloat16)
    if not tiles.paged_tiles(layer, heads[0] // heads[1], 2, 4, window, DEVICE_INFO).prefix:
        pytest.skip("this GPU's tiles are too small for a cascade")
    assert cascade_decode(torch.bfloat16, window, (dim, dim), heads) < 1e-2


def test_a_long_prompt_takes_no_memory_in_the_square_of_its_length_on_a_cpu():
    length = 4096
    q, k, v = (torch.randn(length, heads, 16) for heads in (4, 2, 2))
    layer = LayerCacheSpec(0, 2, 16, 16, torch.float32)
    pool = KVCachePool(layer.nbytes, torch.zeros(1, dtype=torch.int64))
    table = torch.tensor(pool.add_chunk(torch.empty(256 * layer.nbytes, dtype=torch.uint8)))[None]
    prompt = AttentionMetadata(table, torch.tensor([length]), torch.tensor([0, length]), length)
    assert largest_allocation(lambda: paged_ref.paged_attention(q, k, v, pool, layer, prompt, SCALE)) < 2**23
