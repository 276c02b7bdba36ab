"""The Hopper GEMM: its results, which need that GPU, and what it refuses."""

import pytest
import torch
from support.kernel_cases import (
    DEVICE,
    DEVICE_INFO,
    GEMMS_PER_STEP,
    H100_INFO,
    SWIGLU,
    MoECase,
    check_on_hopper_gemm,
    nan_filled_memory,  # noqa: F401
    random_projection,
    recorded_launches,
)

from trainer_ext.kernels.gemm.config import DENSE, GemmConfig
from trainer_ext.kernels.gemm.heuristic import supported_kernels
from trainer_ext.kernels.operands import Weight

pytest.importorskip("triton")
from trainer_ext.kernels.gemm.dispatch import begin_gemm, gemm_problem

BF16 = torch.bfloat16
CONFIG = GemmConfig(64, 128, 64, 12, 7, swap_ab=True, kernel="hopper")

formats = pytest.mark.parametrize(
    ("format", "w8a8"), [("plain", False), ("fp8", False), ("fp8", True), ("nvfp4", False)]
)
sizes = pytest.mark.parametrize(
    ("tokens", "ranks"),
    [(5, (8, 0)), (35, (16, 100)), (100, (16, 64)), (200, (2, 2)), (300, (16, 16)), (2500, (24, 16))],
)


def supports(dtype, projection, activation):
    return "hopper" in supported_kernels(gemm_problem(DENSE, 200, dtype, projection, activation, H100_INFO), H100_INFO)


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.usefixtures("nan_filled_memory")
@formats
@sizes
def test_uneven_experts(format, w8a8, tokens, ranks):
    """Last tiles of every height, an expert with no rows, skipped ids, and a K shorter than the pipeline."""
    case = MoECase.random(tokens, 9, 2, 512, 256, ranks, BF16, format)
    odds = torch.tensor([40, 20, 0, 9, 5, 3, 2, 1, 0.2, 4], device=DEVICE)
    case.topk_ids = odds.expand(tokens, -1).multinomial(2)
    check_on_hopper_gemm(case, w8a8)


@formats
@sizes
def test_every_gemm_of_those_cases_goes_to_this_kernel(format, w8a8, tokens, ranks):
    case = MoECase.random(tokens, 9, 2, 512, 256, ranks, BF16, format, device="meta")
    with recorded_launches(run=False) as launches:
        y = case.run_kernels(fp8_activations=w8a8, device_info=H100_INFO)
        y.backward(torch.empty_like(y))
    assert launches.count("_hopper_gemm_kernel") == GEMMS_PER_STEP


@pytest.mark.parametrize(
    ("changes", "activation", "message"),
    [
        ({"format": "fp8", "dtype": torch.float16}, None, "only in bf16"),
        ({"n": 192}, SWIGLU, "cannot mask"),
        ({"n": 200}, None, "cannot mask"),
        ({"k": 176}, None, "cannot mask"),
        ({"format": "nvfp4", "k": 160}, None, "cannot mask"),
    ],
)
def test_what_it_does_not_support_is_refused_by_the_launcher_too(changes, activation, message):
    options = {"n": 256, "k": 256, "rank": 16, "dtype": BF16} | changes
    projection = random_projection(1, **options, device="meta")
    x = torch.empty(200, options["k"], dtype=options["dtype"], device="meta")
    assert not supports(x.dtype, projection, activation)
    with recorded_launches(run=False):
        _, finish = begin_gemm(DENSE, x, projection, None, CONFIG, H100_INFO, activation)
        with pytest.raises(AssertionError, match=message):
            finish()


def test_it_supports_only_weights_that_tma_can_read():
    projection = random_projection(1, 256, 256, 16, BF16, device="cpu")
    data = projection.weight.data
    assert supports(BF16, projection, SWIGLU)
    transposed = data.mT.contiguous().mT
    unaligned = torch.cat([data.new_zeros(1), data.flatten()])[1:].view_as(data)
    for other in (transposed, unaligned):
        assert not supports(BF16, projection._replace(weight=Weight(other)), SWIGLU)
