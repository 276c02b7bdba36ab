"""The fused MoE op and its reference, against a naive loop."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_cases import (
    DEVICE,
    DEVICE_INFO,
    DTYPES,
    HALF,
    TOLERANCE,
    W8A8_TOLERANCE,
    MoECase,
    nan_filled_memory,  # noqa: F401
    recorded_launches,
    relative_error,
)
from torch.utils.checkpoint import checkpoint

from trainer_ext.kernels.gemm.config import GemmConfig
from trainer_ext.kernels.operands import Activation, Weight
from trainer_ext.kernels.quant.quant_ref import dequantize, quantize
from trainer_ext.platforms import ops

kernels_and_reference = pytest.mark.parametrize(
    "run", [MoECase.run_kernels, MoECase.run_reference], ids=["kernels", "reference"]
)
QUANTIZED_FORMATS = ["fp8", "nvfp4", "mxfp4"]


def run_through_ops(case, padding_mask):
    return ops.fused_moe(*case.operands, padding_mask=padding_mask)


def with_lora_scale(projection, scale):
    return projection._replace(lora=projection.lora._replace(scale=scale))


def fraction_kept(change, expected_change):
    """Return the component of `change` along `expected_change`, which is 1 if rounding lost none of it."""
    return ((change * expected_change).sum() / expected_change.square().sum()).item()


@kernels_and_reference
@pytest.mark.parametrize("dtype", DTYPES)
def test_output_and_every_gradient_on_odd_sizes(run, dtype):
    case = MoECase.random(hidden=70, intermediate=37, dtype=dtype)
    case.check(run(case))


@pytest.mark.parametrize("ranks", [(0, 0), (1, 0), (2, 1), (4, 2), (0, 32), (33, 16), (256, 100)])
def test_any_rank_per_projection(ranks):
    case = MoECase.random(ranks=ranks, experts=3, hidden=64, intermediate=48, dtype=HALF)
    case.check(case.run_kernels())


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(tokens=st.integers(1, 70), experts=st.integers(1, 9), top_k=st.integers(1, 4))
def test_any_number_of_tokens_experts_and_choices(tokens, experts, top_k):
    case = MoECase.random(tokens, experts, min(top_k, experts), hidden=32, intermediate=16)
    case.check(case.run_kernels())
    case.check(case.run_reference())


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(16, 32, 32, 4, 2),
        GemmConfig(16, 64, 64, 4, 3, swap_ab=True),
        GemmConfig(128, 128, 64, 8, 3, swap_ab=True),
    ],
)
def test_many_m_tiles_per_expert(config):
    case = MoECase.random(tokens=170, experts=2, top_k=2, hidden=80, intermediate=48, dtype=HALF)
    case.check(case.run_kernels(config=config))


@kernels_and_reference
@pytest.mark.parametrize(
    "activation",
    [
        Activation("silu", "interleaved", 1.702, 1.5, up_offset=1.0),
        Activation("gelu_tanh"),
        Activation("relu2", "ungated"),
    ],
    ids=lambda activation: activation.layout,
)
def test_other_activations_with_biases(run, activation):
    case = MoECase.random(activation=activation, bias=True)
    case.check(run(case))


@kernels_and_reference
def test_weights_stored_transposed(run):
    case = MoECase.random()
    case.up = case.up._replace(weight=Weight(case.up.weight.data.mT.contiguous().mT))
    case.down = case.down._replace(weight=Weight(case.down.weight.data.mT.contiguous().mT))
    case.check(run(case))


@kernels_and_reference
@pytest.mark.usefixtures("nan_filled_memory")
def test_ids_past_the_last_expert_are_skipped(run):
    case = MoECase.random(experts=5, bias=True)
    case.topk_ids[::2, 0] = 5
    case.topk_ids[3] = 9
    case.check(run(case))


@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize("run", [MoECase.run_kernels, run_through_ops], ids=["kernels", "ops"])
@pytest.mark.parametrize("tokens", [19, pytest.param(2100, marks=pytest.mark.gpu)], ids=["one-kernel", "two-kernel"])
def test_padding_gets_no_output_and_gives_no_gradient(run, tokens):
    case = MoECase.random(tokens, experts=5, bias=True)
    padding_mask = torch.arange(tokens, device=DEVICE)[:, None] >= tokens - 7
    without_padding = replace(case, topk_ids=case.topk_ids.masked_fill(padding_mask, 5))
    with torch.no_grad():
        case.x[-7:] = 1e4  # A graph's buffers keep an earlier batch's values there.
    case.check(run(case, padding_mask), without_padding.run_naive())


@kernels_and_reference
@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize("ids", [[0] * 5 + [2] * 3, []], ids=["5-0-3-0", "no-tokens"])
def test_experts_without_tokens_get_exactly_zero_gradient(run, ids):
    case = MoECase.random(tokens=len(ids), experts=4, top_k=1)
    case.topk_ids = torch.tensor(ids, dtype=torch.long, device=DEVICE).view(-1, 1)
    for name, value in case.output_and_grads(run(case)).items():
        assert value.isfinite().all(), name
        if name.endswith(("A", "B")):
            assert [bool(grad.any()) for grad in value] == [expert in ids for expert in range(4)]


@kernels_and_reference
@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_quantized_experts_match_their_dequantized_weights(run, format):
    # 192 is no multiple of 128, so gate and up each start a block grid of their own.
    case = MoECase.random(tokens=9, experts=2, hidden=256, intermediate=192, format=format, dtype=HALF)
    case.check(run(case))


@pytest.mark.parametrize("contiguous", [False, True])
def test_the_gradient_of_b_has_the_layout_of_b(contiguous):
    case = MoECase.random(tokens=3, experts=3, hidden=72, ranks=(2, 0))
    if contiguous:
        case.up = case.up.with_contiguous_lora(torch.float32)
    assert case.output_and_grads(case.run_kernels())["up B"].stride() == case.up.lora.b.stride()
    case.check(case.run_kernels())


def test_fp8_is_dequantized_without_an_fp8_type():
    case = MoECase.random(tokens=9, experts=2, hidden=160, intermediate=48, format="fp8", dtype=HALF)
    case.check(case.run_kernels(device_info=replace(DEVICE_INFO, native_fp8=False)))


def test_ungated_nvfp4_experts():
    case = MoECase.random(
        hidden=96, intermediate=48, format="nvfp4", activation=Activation("relu2", "ungated"), dtype=HALF
    )
    case.check(case.run_kernels())


@kernels_and_reference
@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_a_tiny_adapter_is_not_rounded_away(run, format):
    def made_tiny(projection):
        weight, lora, _ = projection
        scale = 1e-3 * dequantize(weight, 0).norm() / (lora.b[0].T @ lora.a[0]).norm()
        return with_lora_scale(projection, scale.item())

    case = MoECase.random(tokens=256, experts=2, top_k=1, hidden=256, intermediate=64, format=format, dtype=HALF)
    adapted = replace(case, up=made_tiny(case.up), down=made_tiny(case.down))
    base = replace(case, up=case.up._replace(lora=None), down=case.down._replace(lora=None))
    with torch.no_grad():
        change = run(adapted).double() - run(base).double()
        assert fraction_kept(change, adapted.run_naive() - base.run_naive()) == pytest.approx(1, abs=0.1)


def test_the_reference_in_bf16_on_a_cpu_keeps_a_small_adapter():
    case = MoECase.random(256, experts=2, top_k=1, hidden=256, intermediate=64, dtype=torch.bfloat16, device="cpu")
    case.check(case.run_reference())
    adapted = replace(case, down=with_lora_scale(case.down, 1e-3))
    base = replace(case, down=with_lora_scale(case.down, 0.0))
    change = adapted.run_reference().double() - base.run_reference().double()
    assert fraction_kept(change, adapted.run_naive() - base.run_naive()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
@pytest.mark.parametrize("w8a8", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_zero_rows_and_blocks_give_exact_zeros(format, w8a8):
    """Token 0 goes to an expert of zeros, token 1 is zero, and token 2 gets a gradient of zero."""
    case = MoECase.random(4, experts=2, top_k=1, hidden=128, intermediate=128, ranks=(0, 0), format=format, dtype=HALF)
    matrices = torch.randn(2, 128, 128, device=DEVICE)
    matrices[0] = 0
    case.down = case.down._replace(weight=quantize(matrices, format))
    assert case.down.weight.scale.float().isfinite().all()
    case.topk_ids[:, 0] = torch.tensor([0, 1, 1, 1])
    case.x.data[1] = 0
    for y in (case.run_kernels(fp8_activations=w8a8), case.run_reference(fp8_activations=w8a8)):
        (grad,) = torch.autograd.grad(y, case.x, torch.tensor([[1], [1], [0], [1]]).expand_as(y).to(y))
        assert y.isfinite().all() and grad.isfinite().all()
        assert y.any(1).tolist() == [False, False, True, True]
        assert grad.any(1).tolist() == [False, False, False, True]


def test_the_down_gemm_and_the_sum_come_after_before_output():
    pytest.importorskip("triton")
    case = MoECase.random(tokens=7, experts=3, hidden=32, intermediate=16, ranks=(0, 40))
    with recorded_launches() as launches:
        y = case.run_kernels(before_output=lambda: launches.append("before_output"))
    assert launches[launches.index("before_output") + 1 :] == ["_grouped_gemm_kernel", "_finish_sum_kernel"]
    case.check(y)


def test_an_activation_checkpoint_recomputes_only_the_first_phase():
    case = MoECase.random(tokens=7, experts=3, hidden=32, intermediate=16, ranks=(0, 40))
    reached_output = []
    case.check(checkpoint(case.run_kernels, None, lambda: reached_output.append(True), use_reentrant=False))
    assert reached_output == [True]


def test_the_output_is_freed_without_the_garbage_collector():
    case = MoECase.random(tokens=7, experts=3, hidden=32, intermediate=16)
    pytest.importorskip("triton")
    gc.disable()
    try:
        with recorded_launches(run=False):
            output = weakref.ref(case.run_kernels().untyped_storage())
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 700])
def test_w8a8_matches_the_reference(tokens):
    case = MoECase.random(tokens, experts=3, hidden=384, intermediate=192, format="fp8", dtype=HALF)
    case.check(case.run_kernels(fp8_activations=True), case.run_reference(fp8_activations=True), W8A8_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8", "nvfp4"])
@pytest.mark.parametrize("tokens", [64, 500, 3000])
def test_a_real_shape_is_right_and_repeats_exactly(format, tokens):
    case = MoECase.random(tokens, 128, 8, 2048, 768, (16, 16), torch.bfloat16, format)
    case.check(case.run_kernels(), case.run_reference())
    first = case.output_and_grads(case.run_kernels())
    second = case.output_and_grads(case.run_kernels())
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_routing():
    case = MoECase.random(dtype=torch.bfloat16, hidden=64, intermediate=48)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        case.run_kernels()
        with torch.cuda.graph(graph):
            y = case.run_kernels()
        case.topk_ids.copy_((case.topk_ids * 2) % 5)
        graph.replay()
        assert torch.equal(y, case.run_kernels())


@pytest.mark.gpu
def test_offsets_past_int32():
    case = MoECase.random(37450, 8, 8, 7168, 64, (16, 16), torch.bfloat16)
    assert case.topk_ids.numel() * 7168 > 2**31
    tail = replace(case, x=case.x[-16:], topk_ids=case.topk_ids[-16:], topk_weights=case.topk_weights[-16:])
    leaves = list(case.leaves().values())
    results = [(y, *torch.autograd.grad(y.sum(), leaves)) for y in (case.run_kernels()[-16:], tail.run_naive())]
    assert max(map(relative_error, *results)) < TOLERANCE[torch.bfloat16]
