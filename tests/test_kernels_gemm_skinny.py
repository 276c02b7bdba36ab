"""Decode's GEMM and MoE op, and the kernels that add up what they leave pending."""

import pytest
import torch
from support.kernel_cases import (
    DEVICE,
    DEVICE_INFO,
    HALF,
    SWIGLU,
    TOLERANCE,
    MoECase,
    make_dispatcher,
    naive_linear,
    nan_filled_memory,  # noqa: F401
    random_projection,
    recorded_launches,
    relative_error,
)

from trainer_ext.kernels.gemm.config import LayerShape
from trainer_ext.kernels.operands import Activation, Projection, Weight
from trainer_ext.kernels.pending_sum import PairRouting, PendingSum
from trainer_ext.kernels.quant.quant_ref import E4M3
from trainer_ext.kernels.rms_norm_ref import BlockOutput, Norm
from trainer_ext.kernels.rope_ref import Rotary

pytest.importorskip("triton")
from trainer_ext.kernels.finish_sum import finish_sum
from trainer_ext.kernels.gemm import skinny
from trainer_ext.kernels.moe.act_and_mul import activate_pending
from trainer_ext.kernels.moe.decode_moe import decode_moe
from trainer_ext.kernels.rms_norm import fused_add_rms_norm
from trainer_ext.kernels.rope import rope, rope_pending

pytestmark = pytest.mark.usefixtures("nan_filled_memory")
needs_hopper = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")]
CLAMPED = Activation("silu", "interleaved", 1.702, 7.0, up_offset=1.0)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randn(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def dense(n, k, rank, format="plain", bias=False):
    return random_projection(1, n, k, rank, HALF, format, bias=bias).with_contiguous_lora(HALF)


def check_dense(rows, projections):
    x = randn(rows, projections[0].weight.shape[2])
    assert skinny.obstacle(projections) is None
    pending = skinny.skinny_gemm(x, projections, DEVICE_INFO)
    outputs = finish_sum(pending, DEVICE_INFO).split([each.weight.shape[1] for each in projections], 1)
    errors = [relative_error(y, naive_linear(x, each)) for y, each in zip(outputs, projections, strict=True)]
    assert all(error < TOLERANCE[HALF] for error in errors), errors
    return pending


@pytest.mark.parametrize("rows", [3, 19])
@pytest.mark.parametrize("format", ["plain", "fp8", "nvfp4", "mxfp4"])
def test_projections_of_other_widths_and_ranks_share_a_launch(format, rows):
    """K ends within a split and each N within a tile. The second projection has no adapter."""
    projections = [dense(n, 608, rank, format, bias=True) for n, rank in ((144, 5), (24, 0), (40, 20))]
    with recorded_launches() as launches:
        pending = check_dense(rows, projections)
    assert len(pending.partials) > 1
    assert launches[1:] == ["_finish_sum_kernel"]


@pytest.mark.parametrize("rows", [7, 70])
def test_fp8_with_a_scale_for_each_row(rows):
    def scaled_by_row(n):
        data = randn(1, n, 192).to(E4M3).view(torch.uint8)
        return Projection(Weight(data, "fp8", torch.rand(1, n, 1, device=DEVICE), block=(1, 192)))

    check_dense(rows, [scaled_by_row(72), scaled_by_row(16)])


@pytest.mark.parametrize(
    ("format", "rows", "k", "widths_and_ranks"),
    [
        pytest.param(format, *sizes, marks=needs_hopper)
        for format in ("plain", "fp8", "nvfp4", "mxfp4")
        for sizes in (
            (19, 1216, ((160, 5), (32, 0), (96, 16))),
            (70, 1216, ((17056, 40),)),
            (64, 2880, ((5152, 0),)),
        )
    ],
)
def test_more_rows_take_wgmma(format, rows, k, widths_and_ranks):
    """K ends within a step and each N within a tile. The wide ones take more steps than there are stages."""
    projections = [dense(n, k, rank, format, bias=rows == 19) for n, rank in widths_and_ranks]
    if format == "fp8":
        for weight, _, _ in projections:
            weight.scale.mul_(torch.rand_like(weight.scale) + 0.5)  # So that a wrong one shows.
    with recorded_launches() as launches:
        check_dense(rows, projections)
    assert launches[0] == "_wgmma_gemm_kernel"


@pytest.mark.parametrize(
    ("rows", "num_experts", "k", "has_bias", "dtype"),
    [
        pytest.param(1, 128, 2048, False, torch.bfloat16, marks=needs_hopper),
        pytest.param(67, 60, 2880, True, torch.bfloat16, marks=needs_hopper),
        pytest.param(128, 8, 4096, False, torch.float32, marks=needs_hopper),
    ],
)
def test_a_routers_logits(rows, num_experts, k, has_bias, dtype):
    from trainer_ext.kernels.gemm.hopper.skinny_mma import router_gemm

    x, weight, bias = randn(rows, k), randn(num_experts, k), randn(num_experts) if has_bias else None
    assert skinny.supports_router(x, weight, DEVICE_INFO)
    logits = router_gemm(x, weight, bias, dtype)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    assert logits.dtype == dtype and relative_error(logits, expected) < (1e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 9, 64])
def test_a_real_layers_projections(rows):
    check_dense(rows, [dense(n, 2048, 16, "fp8") for n in (4096, 512, 512)])


def test_projections_that_cannot_share_a_launch_say_why():
    plain = dense(32, 64, 2)
    assert "format" in skinny.obstacle([plain, dense(32, 64, 2, "fp8")])
    assert "bias" in skinny.obstacle([plain, dense(32, 64, 2, bias=True)])
    assert "rank" in skinny.obstacle([dense(32, 64, 65)])
    assert "contiguous" in skinny.obstacle([Projection(Weight(randn(1, 64, 32).mT))])


def run_moe(case):
    up, down = (each.with_contiguous_lora(HALF) for each in (case.up, case.down))
    gemm = make_dispatcher(LayerShape(len(up.weight.data), down.weight.shape[2]))
    with recorded_launches() as launches:
        pending = decode_moe(case.x, case.topk_ids, case.topk_weights, up, down, case.activation, gemm)
    assert relative_error(finish_sum(pending, DEVICE_INFO), case.run_naive()) < TOLERANCE[HALF]
    return launches


def test_many_tokens_are_sorted():
    case = MoECase.random(dtype=HALF)
    case.topk_ids[3, 1] = 5
    assert run_moe(case)[0] == "_sort_by_expert_kernel"


@pytest.mark.parametrize(
    ("format", "activation", "bias", "top_k", "intermediate", "ranks"),
    [
        pytest.param("fp8", SWIGLU, False, 4, 192, (16, 16), marks=needs_hopper),
        pytest.param("plain", Activation("relu2", "ungated"), False, 6, 1056, (0, 0), marks=needs_hopper),
        pytest.param("nvfp4", Activation("gelu_tanh"), False, 2, 128, (2, 40), marks=needs_hopper),
        pytest.param("mxfp4", CLAMPED, True, 10, 96, (8, 8), marks=needs_hopper),
    ],
)
def test_a_few_tokens_go_unsorted(format, activation, bias, top_k, intermediate, ranks):
    """Tokens share experts, one names an expert twice, and the very first pair is skipped."""
    for tokens in (1, 2):
        case = MoECase.random(tokens, 12, top_k, 608, intermediate, ranks, HALF, format, activation, bias)
        case.topk_ids[0, 0] = 12
        case.topk_ids[1:, 1] = case.topk_ids[0, 1]
        case.topk_ids[1:, 0] = case.topk_ids[0, 1]
        assert run_moe(case) == ["_register_gemm_kernel", "_activate_pending_kernel", "_register_gemm_kernel"]


@pytest.mark.parametrize("activation", [SWIGLU, CLAMPED, Activation("relu2", "ungated")], ids=lambda each: each.layout)
def test_the_activation_adds_up_partial_sums(activation):
    partials = randn(3, 2, 600, dtype=torch.float32)
    hidden = activate_pending(PendingSum(partials, HALF), activation, DEVICE_INFO)
    assert relative_error(hidden, activation(partials.sum(0).double())) < TOLERANCE[HALF]


@pytest.mark.parametrize("kind", ["splits", "sorted pairs", "split pairs"])
def test_the_norm_adds_up_a_pending_sum_as_a_launch_of_its_own_would(kind):
    tokens, top_k, hidden = 5, 3, 2048
    ids = torch.randint(0, 5, (tokens, top_k), device=DEVICE)  # Of which 4 is skipped.
    routing = PairRouting(ids, randn(tokens, top_k), None, 4)
    pending = PendingSum(randn(3, tokens * top_k, hidden, dtype=torch.float32), HALF, routing)
    if kind == "splits":
        pending = PendingSum(pending.partials[:, :tokens].contiguous(), HALF)
    elif kind == "sorted pairs":
        rows = torch.randperm(tokens * top_k, device=DEVICE, dtype=torch.int32).masked_fill(ids.flatten() == 4, -1)
        pending = PendingSum(pending.partials[:1].to(HALF), HALF, routing._replace(pair_rows=rows))
    residual = randn(tokens, hidden)
    norm = Norm(randn(hidden), 1e-6)
    total, normed = fused_add_rms_norm(residual, BlockOutput(pending), norm, DEVICE_INFO)
    expected = fused_add_rms_norm(residual, BlockOutput(finish_sum(pending, DEVICE_INFO)), norm, DEVICE_INFO)
    assert torch.equal(total, expected[0])
    # Batch invariance needs the same bits from sorted pairs. fp32 parts are spread over the threads in another way.
    assert relative_error(normed, expected[1]) <= (0 if kind == "sorted pairs" else 1e-3)


@pytest.mark.parametrize("widths", [[96, 32, 32], [96, 32]], ids=["value", "key as value"])
def test_rope_adds_up_partial_sums(widths):
    pending = PendingSum(randn(3, 2, sum(widths), dtype=torch.float32), HALF)
    rotary = Rotary(randn(2, 8), randn(2, 8))
    norms = [Norm(randn(32), 1e-6), None, Norm(None, 1e-6)]
    parts = finish_sum(pending, DEVICE_INFO).split(widths, 1)
    heads = [each.unflatten(1, (-1, 32)) for each in (*parts[:2], parts[-1])]
    torch.testing.assert_close(
        rope_pending(pending, widths, 32, rotary, norms, DEVICE_INFO), rope(heads, rotary, norms, DEVICE_INFO)
    )
