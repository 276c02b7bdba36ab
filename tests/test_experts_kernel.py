"""The fused expert op and its twin, against a naive loop. On a GPU the kernels run; elsewhere they are interpreted."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import CHIP, DEVICE, DTYPES, HALF, TOLERANCE, Layer, error, launcher, projection

from trainer_ext.backends import ops
from trainer_ext.kernels.codes import decode, encode, round_activations
from trainer_ext.kernels.operands import Activation, Weight
from trainer_ext.kernels.tiles import Shape, Tile

both = pytest.mark.parametrize("op", [Layer.triton, Layer.twin], ids=["triton", "twin"])
FORMATS = ["fp8", "nvfp4", "mxfp4"]


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_output_and_every_gradient_on_odd_widths(op, dtype):
    layer = Layer.random(hidden=70, width=37, dtype=dtype)
    layer.check(op(layer))


@pytest.mark.parametrize("ranks", [(0, 0), (1, 0), (0, 32), (33, 16), (256, 100)])
def test_any_rank_per_projection(ranks):
    layer = Layer.random(ranks=ranks, experts=3, hidden=64, width=48, dtype=HALF)
    layer.check(layer.triton())


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(tokens=st.integers(1, 70), experts=st.integers(1, 9), top_k=st.integers(1, 4))
def test_any_number_of_tokens_experts_and_choices(tokens, experts, top_k):
    layer = Layer.random(tokens, experts, min(top_k, experts), hidden=32, width=16)
    layer.check(layer.triton())
    layer.check(layer.twin())


@pytest.mark.parametrize(("tokens", "experts"), [(300, 5), (1500, 5), (1500, 256)])
def test_pairs_are_sorted_stably_and_skipped_ones_get_no_row(tokens, experts):
    pytest.importorskip("triton")
    from trainer_ext.kernels.pairs_triton import sort_pairs

    ids = torch.randint(experts + 2, (tokens, 3), device=DEVICE)
    pairs, flat = sort_pairs(ids, experts, CHIP), ids.flatten()
    wanted = flat.argsort(stable=True)[: (flat < experts).sum()]
    assert pairs.offsets.tolist() == [0, *flat.bincount()[:experts].cumsum(0).tolist()] and pairs.taken.item() == 0
    assert pairs.order[: len(wanted)].tolist() == wanted.tolist()
    assert pairs.places[wanted].tolist() == list(range(len(wanted)))


@pytest.mark.parametrize("tile", [Tile(16, 32, 32, 4, 2), Tile(16, 64, 64, 4, 3, True), Tile(128, 128, 64, 8, 3, True)])
def test_many_row_tiles_per_expert(tile):
    layer = Layer.random(tokens=170, experts=2, top_k=2, hidden=80, width=48, dtype=HALF)
    layer.check(layer.triton(tile=tile))


@both
@pytest.mark.parametrize("activation", [Activation("clamped", 1.702, 1.5), Activation("relu2")], ids=lambda a: a.kind)
def test_other_activations_with_biases(op, activation):
    layer = Layer.random(activation=activation, bias=True)
    layer.check(op(layer))


@both
def test_weights_stored_transposed(op):
    layer = Layer.random()
    layer.up, layer.down = (s._replace(weight=Weight(s.weight.data.mT.contiguous().mT)) for s in (layer.up, layer.down))
    layer.check(op(layer))


@pytest.fixture
def poisoned(monkeypatch):
    """torch.empty fills with NaN in this mode."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(4, device=DEVICE).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@both
def test_ids_past_the_last_expert_are_skipped(op, poisoned):
    layer = Layer.random()
    layer.ids[::2, 0], layer.ids[3] = 5, 9
    layer.check(op(layer))


@both
@pytest.mark.parametrize("ids", [[0] * 5 + [2] * 3, []], ids=["5-0-3-0", "no-tokens"])
def test_experts_without_tokens_get_exactly_zero_gradient(op, ids, poisoned):
    layer = Layer.random(tokens=len(ids), experts=4, top_k=1)
    layer.ids = torch.tensor(ids, dtype=torch.long, device=DEVICE).view(-1, 1)
    for name, value in layer.results(op(layer)).items():
        assert value.isfinite().all(), name
        if name[-1] in "AB":
            assert [bool(grad.any()) for grad in value] == [expert in ids for expert in range(4)]


@both
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_experts_match_their_decoded_weights(op, format):
    # 192 is no multiple of 128, so gate and up each start a block grid of their own.
    layer = Layer.random(tokens=9, experts=2, hidden=256, width=192, format=format, dtype=HALF)
    layer.check(op(layer))


def test_fp8_is_decoded_without_an_fp8_type():
    layer = Layer.random(tokens=9, experts=2, hidden=160, width=48, format="fp8", dtype=HALF)
    layer.check(layer.triton(chip=replace(CHIP, native_fp8=False)))


def test_ungated_nvfp4_experts():
    layer = Layer.random(hidden=96, width=48, format="nvfp4", activation=Activation("relu2"), dtype=HALF)
    layer.check(layer.triton())


@pytest.mark.parametrize(("format", "rank"), [("plain", 8), ("plain", 40), ("fp8", 0), ("nvfp4", 8), ("mxfp4", 0)])
@pytest.mark.parametrize("tile", [None, Tile(32, 64, 128, 4, 3, True)], ids=["split", "tiled"])
def test_dense_projection_with_ragged_edges(format, rank, tile):
    check_dense(21, 576, 288, format, rank, tile, bias=True)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("rows", "width", "depth"), [(64, 2048, 4096), (200, 2048, 4096), (100, 512, 2048), (1111, 2048, 4096)]
)
def test_dense_projection_at_a_real_shape(format, rows, width, depth):
    check_dense(rows, width, depth, format, 16)


def check_dense(rows, width, depth, format, rank, tile=None, bias=False):
    side = projection(1, width, depth, rank, HALF, format, bias=bias)
    run = launcher(Shape(0, width, depth, format.replace("plain", "bf16")), HALF, tile)
    from trainer_ext.kernels.experts_triton import dense

    x = torch.randn(rows, depth, device=DEVICE).to(HALF).requires_grad_()
    matrix = decode(side.weight, 0).double().T + (side.lora.scale * side.lora.a[0].T @ side.lora.b[0] if rank else 0)
    y, expected = dense(x, side, run), x.double() @ matrix + (side.bias if bias else 0)
    grad, leaves = torch.randn_like(y), [x, *(side.lora[:2] if rank else ())]
    assert error(y, expected) < TOLERANCE[HALF]
    assert (
        max(map(error, torch.autograd.grad(y, leaves, grad), torch.autograd.grad(expected, leaves, grad)))
        < TOLERANCE[HALF]
    )


@both
@pytest.mark.parametrize("format", FORMATS)
def test_a_tiny_adapter_is_not_rounded_away(op, format):
    layer = Layer.random(tokens=256, experts=2, top_k=1, hidden=256, width=64, format=format, dtype=HALF)
    adapted = replace(layer)
    for name in ("up", "down"):
        side = getattr(layer, name)
        size = 1e-3 * decode(side.weight, 0).norm() / (side.lora.b[0].T @ side.lora.a[0]).norm()
        setattr(adapted, name, side._replace(lora=side.lora._replace(scale=size.item())))
        setattr(layer, name, side._replace(lora=None))
    with torch.no_grad():
        change, wanted = op(adapted).double() - op(layer).double(), adapted.naive() - layer.naive()
    assert (change * wanted).sum().item() / wanted.square().sum().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rounded", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_zero_rows_and_blocks_give_exact_zeros(format, rounded):
    layer = Layer.random(tokens=4, experts=2, top_k=1, hidden=128, width=128, ranks=(0, 0), format=format, dtype=HALF)
    matrices = torch.randn(2, 128, 128, device=DEVICE) * torch.arange(2, device=DEVICE).view(2, 1, 1)
    layer.down = layer.down._replace(weight=encode(matrices, format))
    assert layer.down.weight.scale.float().isfinite().all()
    layer.ids[:, 0], layer.x.data[1] = torch.tensor([0, 1, 1, 1]), 0
    for y in (layer.triton(fp8_activations=rounded), layer.twin(fp8_activations=rounded)):
        (grad,) = torch.autograd.grad(y, layer.x, torch.tensor([[1], [1], [0], [1]]).expand_as(y).to(y))
        assert y.isfinite().all() and grad.isfinite().all()
        assert y.any(1).tolist() == [False, False, True, True]
        assert grad.any(1).tolist() == [False, False, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 700])
def test_fp8_activations_match_the_twin(tokens):
    from trainer_ext.kernels.codes_triton import round_to_fp8

    layer = Layer.random(tokens, experts=3, hidden=384, width=192, format="fp8", dtype=HALF)
    codes, scales = round_to_fp8(layer.x, CHIP)
    rounded = codes.float() * scales.repeat_interleave(128, 1)
    assert error(rounded, round_activations(layer.x)) < 5e-3
    # A bf16 ulp in the hidden rows moves some of them to the next FP8 code.
    layer.check(layer.triton(fp8_activations=True), layer.twin(fp8_activations=True), tolerance=3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [64, 500, 3000])
def test_a_real_shape_is_right_and_repeats_exactly(format, tokens):
    layer = Layer.random(tokens, 128, 8, 2048, 768, (16, 16), torch.bfloat16, format)
    layer.check(layer.triton(), layer.twin())
    first, second = layer.results(layer.triton()), layer.results(layer.triton())
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize(("tokens", "ranks"), [(5, (8, 0)), (100, (16, 64)), (300, (16, 16)), (2500, (24, 16))])
def test_uneven_experts_in_the_streaming_kernel(format, tokens, ranks, poisoned):
    """Last tiles of every width, an expert with no rows, skipped ids, and a depth shorter than the ring."""
    layer = Layer.random(tokens, 9, 2, 512, 256, ranks, torch.bfloat16, format)
    odds = torch.tensor([40, 20, 0, 9, 5, 3, 2, 1, 0.2, 4], device=DEVICE)
    layer.ids = odds.expand(tokens, -1).multinomial(2)
    layer.check(layer.triton())
    if format == "fp8":
        layer.check(layer.triton(fp8_activations=True), layer.twin(fp8_activations=True), tolerance=3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "nvfp4"])
def test_no_load_overwrites_a_tile_that_the_adapter_still_reads(format):
    side, x = projection(1, 512, 2048, 16, HALF, format), torch.randn(16384, 2048, device=DEVICE).to(HALF)
    run = launcher(Shape(0, 512, 2048, format.replace("plain", "bf16")), HALF, Tile(64, 64, 128, 4, 3, True))
    from trainer_ext.kernels.experts_triton import dense

    with torch.no_grad():
        wanted = x.float() @ (decode(side.weight, 0).T + side.lora.scale * side.lora.a[0].T @ side.lora.b[0])
        for _ in range(20):
            assert ((dense(x, side, run) - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < TOLERANCE[HALF]


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_new_batch_sizes_compile_nothing(format, monkeypatch):
    import triton

    def step(tokens):
        layer = Layer.random(tokens, 16, 8, 512, 256, (16, 16), torch.bfloat16, format)
        side = projection(1, 512, 512, 16, torch.bfloat16, format)
        for training in (False, True):
            with torch.set_grad_enabled(training):
                y = ops.experts(ops.dense(layer.x, side), layer.ids, layer.weights, layer.up, layer.down, Activation())
        y.backward(torch.ones_like(y))

    step(7)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for tokens in (1, 16, 100, 129, 1000, 5001):
        step(tokens)
    assert compiled == []


@pytest.mark.gpu
def test_a_graph_replays_with_other_routing():
    layer = Layer.random(dtype=torch.bfloat16, hidden=64, width=48)
    with torch.no_grad():
        layer.triton()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer.triton()
        layer.ids.copy_((layer.ids * 2) % 5)
        graph.replay()
        assert torch.equal(y, layer.triton())


@pytest.mark.gpu
def test_offsets_past_int32():
    layer = Layer.random(37450, 8, 8, 7168, 64, (16, 16), torch.bfloat16)
    assert layer.ids.numel() * 7168 > 2**31
    tail = replace(layer, x=layer.x[-16:], ids=layer.ids[-16:], weights=layer.weights[-16:])
    results = [
        (y, *torch.autograd.grad(y.sum(), [*layer.leaves().values()])) for y in (layer.triton()[-16:], tail.naive())
    ]
    assert max(map(error, *results)) < TOLERANCE[torch.bfloat16]


def test_the_twin_in_bf16_on_a_cpu_keeps_a_small_adapter():
    layer = Layer.random(tokens=256, experts=2, top_k=1, hidden=256, width=64, dtype=torch.bfloat16, device="cpu")
    layer.check(layer.twin())
    small, none = (
        replace(layer, down=layer.down._replace(lora=layer.down.lora._replace(scale=scale))) for scale in (1e-3, 0.0)
    )
    change, wanted = small.twin().double() - none.twin().double(), small.naive() - none.naive()
    assert ((change * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.1)
