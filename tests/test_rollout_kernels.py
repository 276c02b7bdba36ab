"""Paged attention and the sampler, against plain references."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from kernel_cases import CHIP, DEVICE, DTYPES, TOLERANCE, error

from trainer_ext.kernels import draw, pages, rotary
from trainer_ext.kernels.pages import PAGE, LayerPages, PagedRows, Pool

pytest.importorskip("triton")
from trainer_ext.kernels import draw_triton, norm_triton, pages_triton, rotary_triton, router_triton, top_k_triton

both = pytest.mark.parametrize(
    "attention", [partial(pages_triton.paged_attention, chip=CHIP), pages.paged_attention], ids=["triton", "twin"]
)


def reference(q, k, v, window, sinks):
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    distance = torch.arange(len(q), device=DEVICE)[:, None] - torch.arange(len(q), device=DEVICE)
    shares = (0.2 * torch.einsum("qhd,khd->hqk", q.double(), k)).exp() * (
        (distance >= 0) & (distance < (window or 999))
    )
    total = shares.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", shares / total, v)


def prefill_then_decode(attention, dtype, stored=None, window=None, sinks=None, widths=(24, 16), latent=False):
    """The worst error over two prefill chunks and a decode step, for rows of 150 and 21 tokens in shuffled pages."""
    layer = LayerPages(64, 2, *widths, stored or dtype, latent)
    pool = Pool(64 + sum(layer.sizes), torch.zeros(1, dtype=torch.int64, device=DEVICE))
    pool.allocate(24)
    pool.memory.fill_(255)  # NaN in every dtype.
    as_int = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    table, shared = torch.randperm(24, device=DEVICE).int().view(2, 12), as_int([2 * PAGE + 3, 20])
    sizes = (6, widths[0] + latent * widths[1]), (2, widths[0]), (2, widths[1])
    rows = [[torch.randn(count, *size, device=DEVICE).to(dtype) for size in sizes] for count in (150, 21)]
    expected, worst = [reference(q, torch.cat([k, v], 2) if latent else k, v, window, sinks) for q, k, v in rows], 0
    for spans in ([(0, 70), (0, 3)], [(70, 149), (3, 20)], [(149, 150), (20, 21)]):
        new = [end - start for start, end in spans]
        batch = PagedRows(table, shared, as_int([end for _, end in spans]), as_int([0, *accumulate(new)]), max(new))
        inputs = [torch.cat([row[i][slice(*span)] for row, span in zip(rows, spans, strict=True)]) for i in range(3)]
        out = attention(*inputs, pool, layer, batch, 0.2, window, sinks)
        assert out.isfinite().all()
        worst = max(worst, error(out, torch.cat([e[slice(*span)] for e, span in zip(expected, spans, strict=True)])))
    return worst


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_paged_attention(attention, dtype):
    assert prefill_then_decode(attention, dtype) < TOLERANCE[dtype]


@both
def test_sliding_window_and_sinks(attention):
    assert prefill_then_decode(attention, torch.float32, window=9, sinks=torch.randn(6, device=DEVICE)) < 1e-5


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "few_rows"), [(None, 64), (40, 64), (None, 0)])
def test_a_run_of_rows_reads_its_prompt_together(attention, dtype, window, few_rows, monkeypatch):
    """Rows 1 to 3 share 291 tokens, which three programs read. Row 0 has them too, and is in no run."""
    monkeypatch.setattr(pages_triton, "FEW_ROWS", few_rows)
    layer, sinks, shared = LayerPages(0, 2, 24, 16, dtype), torch.randn(6, device=DEVICE), 291
    pool = Pool(sum(layer.sizes), torch.zeros(1, dtype=torch.int64, device=DEVICE))
    pool.allocate(27).fill_(255)
    as_int = partial(torch.tensor, dtype=torch.int32, device=DEVICE)
    table, lengths = as_int([[*range(19), 19 + 2 * row, 20 + 2 * row] for row in range(4)]), [300, 292, 320, 293]
    rows = [[torch.randn(n, *size, device=DEVICE).to(dtype) for size in ((6, 24), (2, 24), (2, 16))] for n in lengths]
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        for own, first in zip(row, rows[0], strict=True):
            own[:shared] = first[:shared]
        alone = PagedRows(table[index, None], as_int([shared]), as_int([length - 1]), as_int([0, length - 1]), 319)
        pages.paged_attention(*(each[:-1] for each in row), pool, layer, alone, 0.2)
    runs = as_int([[1, 3], [0, 0]]), as_int([0, shared, shared, shared])
    batch = PagedRows(table, as_int([shared] * 4), as_int(lengths), as_int(range(5)), 1, *runs)
    out = attention(
        *(torch.stack([row[i][-1] for row in rows]) for i in range(3)), pool, layer, batch, 0.2, window, sinks
    )
    assert error(out, torch.stack([reference(*row, window, sinks)[-1] for row in rows])) < TOLERANCE[dtype]


@both
def test_latent_attention(attention):
    assert prefill_then_decode(attention, torch.float32, latent=True) < 1e-5


@pytest.mark.gpu
def test_latent_attention_at_deepseeks_width():
    attention = partial(pages_triton.paged_attention, chip=CHIP)
    assert prefill_then_decode(attention, torch.bfloat16, widths=(64, 512), latent=True) < 1e-2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normed", [False, True])
def test_norm_and_rotary_embedding_with_gradients(dtype, normed):
    inputs = [torch.randn(5, heads, 24, device=DEVICE).to(dtype).requires_grad_() for heads in (10, 2)]
    angles, pulls = torch.randn(2, 5, 24, device=DEVICE).to(dtype), [torch.randn_like(x) for x in inputs]
    norms = rotary.Norms(*torch.randn(2, 24, device=DEVICE).to(dtype), 0.1) if normed else None
    outputs = rotary_triton.rotate(*inputs, *angles, norms, CHIP), rotary.rotate(*inputs, *angles, norms)
    assert max(map(error, *((*y, *torch.autograd.grad(y, inputs, pulls)) for y in outputs))) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(dtype):
    x, weight = (torch.randn(size, device=DEVICE).to(dtype) for size in ((2, 3, 70), 70))
    wanted = torch.rms_norm(x.double(), [70], weight.double(), 0.1)
    assert error(norm_triton.rms_norm(x, weight, 0.1, CHIP), wanted) < TOLERANCE[dtype]
    addend = torch.randn(3, 2, 70, device=DEVICE).to(dtype).transpose(0, 1)
    total, normed = norm_triton.sum_and_norm(x, addend, weight, 0.1, CHIP)
    assert torch.equal(total, x + addend) and torch.equal(normed, norm_triton.rms_norm(total, weight, 0.1, CHIP))


def test_top_k_takes_the_first_of_equals_and_survives_nan():
    scores = torch.randn(9, 60, device=DEVICE).round(decimals=1) + 0.0
    scores[0, 3:], scores[1] = -torch.inf, -scores[1].abs() - 1
    wanted = scores.sort(descending=True, stable=True)
    torch.testing.assert_close(top_k_triton.top_k(scores, 6), (wanted.values[:, :6], wanted.indices[:, :6]))
    for row in (torch.nan, -torch.nan):
        assert top_k_triton.top_k(torch.full_like(scores[:1], row), 6)[1].tolist() == [list(range(6))]


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("replayed", [False, True])
def test_the_softmax_router_with_gradients(normalise, replayed):
    logits = torch.randn(7, 60, device=DEVICE, requires_grad=True)
    own = ids = logits.topk(6).indices
    forced = torch.rand(7, 3, 60, device=DEVICE).topk(6).indices.short()[:, 1] if replayed else None
    if replayed:
        forced[2] = -1
        ids = torch.where(forced < 0, own, forced)
    wanted = logits.softmax(1).gather(1, ids)
    wanted = wanted / wanted.sum(1, keepdim=True) if normalise else wanted
    weights, chosen, preferred = router_triton.route(logits, 6, normalise, torch.float32, forced)
    assert torch.equal(chosen, ids) and torch.equal(preferred, own)
    pull = torch.randn_like(wanted)
    assert max(map(error, *((y, *torch.autograd.grad(y, logits, pull)) for y in (weights, wanted)))) < 1e-5


def test_fp8_cache_in_the_twin():
    assert 1e-2 < prefill_then_decode(pages.paged_attention, torch.float32, torch.float8_e4m3fn) < 5e-2


@pytest.mark.gpu
@pytest.mark.parametrize(("stored", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float8_e4m3fn, 8e-2)])
def test_full_width_heads(stored, tolerance):
    attention = partial(pages_triton.paged_attention, chip=CHIP)
    assert prefill_then_decode(attention, torch.bfloat16, stored, widths=(128, 128)) < tolerance


def test_the_kernel_draws_what_its_twin_draws():
    scores = torch.randn(40, 5000, device=DEVICE)
    scores[:, :2100] = -torch.inf
    keys, positions = torch.randint(2**63 - 1, (40,), device=DEVICE), torch.arange(40, device=DEVICE).int()
    tokens = draw_triton.draw(scores, keys, positions)
    assert torch.equal(tokens, draw.draw(scores, keys, positions)) and len(tokens.unique()) > 30


def test_log_totals():
    scores = 30 * torch.randn(3, 9000, device=DEVICE)
    scores[0, :5000], scores[1] = -torch.inf, scores[1] / 30 - 500
    torch.testing.assert_close(draw_triton.log_totals(scores), scores.logsumexp(1))


@pytest.mark.parametrize("varied", ["key", "position"])
def test_draws_follow_the_distribution(varied):
    shares, count = torch.tensor([0.5, 0.3, 0.15, 0.045, 0.005, 0.0]), 40000
    fixed = torch.full((count,), 12345)
    keys, positions = (torch.randint(2**63 - 1, (count,)), fixed) if varied == "key" else (fixed, torch.arange(count))
    found = draw.draw(shares.log().expand(count, -1), keys, positions).bincount(minlength=6) / count
    assert ((found - shares).abs() <= 4 * (shares / count).sqrt()).all()
