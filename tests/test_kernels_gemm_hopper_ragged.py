"""The Hopper GEMM with other activations than SwiGLU, biases, uncommon ranks, and widths that end within a tile."""

import pytest
import torch
from support.kernel_cases import (
    DEVICE,
    DEVICE_INFO,
    GEMMS_PER_STEP,
    H100_INFO,
    SWIGLU,
    TOLERANCE,
    MoECase,
    check_on_hopper_gemm,
    make_dispatcher,
    naive_linear,
    nan_filled_memory,  # noqa: F401
    random_projection,
    recorded_launches,
    relative_error,
)

from trainer_ext.kernels.gemm.config import LayerShape
from trainer_ext.kernels.operands import Activation

pytest.importorskip("triton")
from trainer_ext.kernels.linear import linear

BF16 = torch.bfloat16
GPT_OSS = Activation("silu", "interleaved", 1.702, 7.0, up_offset=1.0)

# Gate and up end within a scale block, N within a tile, and K within a step.
other_layers = pytest.mark.parametrize(
    ("activation", "format", "w8a8", "tokens", "hidden", "intermediate"),
    [
        pytest.param(Activation("gelu_tanh"), "fp8", False, 140, 512, 704, id="gelu-decode"),
        pytest.param(Activation("gelu_tanh"), "fp8", False, 1200, 512, 704, id="gelu"),
        pytest.param(Activation("relu2", "ungated"), "fp8", False, 140, 480, 448, id="relu2-decode"),
        pytest.param(Activation("relu2", "ungated"), "fp8", False, 1200, 480, 448, id="relu2"),
        pytest.param(Activation("relu2", "ungated"), "fp8", True, 1200, 512, 256, id="relu2-w8a8"),
        pytest.param(Activation(softcap=2.0, up_softcap=3.0), "plain", False, 5, 160, 192, id="softcap-bf16"),
        pytest.param(SWIGLU, "fp8", True, 1200, 320, 192, id="w8a8"),
        pytest.param(Activation("gelu_tanh"), "nvfp4", False, 1200, 512, 704, id="gelu-nvfp4"),
        pytest.param(Activation("relu2", "ungated"), "nvfp4", False, 20, 384, 448, id="relu2-nvfp4-decode"),
    ],
)
# A rank may be odd, too short for a copy of 16 bytes, or so large that it takes stages, of which the last is not full.
biased_layers = pytest.mark.parametrize(
    ("activation", "format", "w8a8", "tokens", "ranks"),
    [
        pytest.param(GPT_OSS, "mxfp4", False, 20, (4, 1), id="gpt-oss-decode"),
        pytest.param(GPT_OSS, "mxfp4", False, 1200, (2, 128), id="gpt-oss"),
        pytest.param(SWIGLU, "plain", False, 20, (100, 12), id="bf16"),
        pytest.param(GPT_OSS, "fp8", True, 1200, (67, 3), id="w8a8"),
    ],
)


def launches_on_an_h100(case, w8a8):
    with recorded_launches(run=False) as launches:
        y = case.run_kernels(fp8_activations=w8a8, device_info=H100_INFO)
        y.backward(torch.empty_like(y))
    return launches


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.usefixtures("nan_filled_memory")
@other_layers
def test_other_activations_and_ragged_widths(activation, format, w8a8, tokens, hidden, intermediate):
    case = MoECase.random(tokens, 9, 2, hidden, intermediate, (16, 16), BF16, format, activation)
    if format == "fp8":
        for projection in (case.up, case.down):
            projection.weight.scale.mul_(torch.rand_like(projection.weight.scale) + 0.5)  # So that a wrong one shows.
    check_on_hopper_gemm(case, w8a8)


@other_layers
def test_those_layers_go_to_this_kernel(activation, format, w8a8, tokens, hidden, intermediate):
    case = MoECase.random(tokens, 9, 2, hidden, intermediate, (16, 16), BF16, format, activation, device="meta")
    assert launches_on_an_h100(case, w8a8).count("_hopper_gemm_kernel") == GEMMS_PER_STEP


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.usefixtures("nan_filled_memory")
@biased_layers
def test_biases_and_uncommon_ranks(activation, format, w8a8, tokens, ranks):
    check_on_hopper_gemm(MoECase.random(tokens, 9, 2, 320, 192, ranks, BF16, format, activation, bias=True), w8a8)


@biased_layers
def test_the_biased_layers_go_to_this_kernel(activation, format, w8a8, tokens, ranks):
    case = MoECase.random(tokens, 9, 2, 320, 192, ranks, BF16, format, activation, bias=True, device="meta")
    assert launches_on_an_h100(case, w8a8).count("_hopper_gemm_kernel") == GEMMS_PER_STEP


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.usefixtures("nan_filled_memory")
@pytest.mark.parametrize(("n", "k"), [(576, 704), (32, 512)])
def test_a_ragged_dense_layer(n, k):
    projection = random_projection(1, n, k, 16, BF16, "fp8")
    projection.weight.scale.mul_(torch.rand_like(projection.weight.scale) + 0.5)
    x = torch.randn(1100, k, dtype=BF16, device=DEVICE, requires_grad=True)
    grad_output = torch.randn(1100, n, dtype=BF16, device=DEVICE)
    with recorded_launches() as launches:
        outputs = linear(x, projection, make_dispatcher(LayerShape(0, n, k, "fp8"))), naive_linear(x, projection)
        results = [(y, *torch.autograd.grad(y, [x, *projection.lora_tensors()], grad_output.to(y))) for y in outputs]
    assert max(map(relative_error, *results)) < TOLERANCE[BF16]
    assert launches.count("_hopper_gemm_kernel") == 2
