"""RMSNorm and fused add + RMSNorm, against torch's."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, DTYPES, TOLERANCE, relative_error

pytest.importorskip("triton")
from trainer_ext.kernels.rms_norm import fused_add_rms_norm, rms_norm


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(dtype):
    x = torch.randn(2, 3, 70, device=DEVICE).to(dtype)
    weight = torch.randn(70, device=DEVICE).to(dtype)
    expected = torch.rms_norm(x.double(), [70], weight.double(), 0.1)
    assert relative_error(rms_norm(x, weight, 0.1, DEVICE_INFO), expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_add_gives_the_bits_of_an_add_and_a_norm(dtype):
    x = torch.randn(2, 3, 70, device=DEVICE).to(dtype)
    residual = torch.randn(3, 2, 70, device=DEVICE).to(dtype).transpose(0, 1)
    weight = torch.randn(70, device=DEVICE).to(dtype)
    added, normalized = fused_add_rms_norm(x, residual, weight, 0.1, DEVICE_INFO)
    assert torch.equal(added, x + residual)
    assert torch.equal(normalized, rms_norm(added, weight, 0.1, DEVICE_INFO))
