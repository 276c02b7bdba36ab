"""QK-norm and RoPE, against the reference."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, DTYPES, TOLERANCE, relative_error

from trainer_ext.kernels import rope_ref

pytest.importorskip("triton")
from trainer_ext.kernels.rope import rope


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_norm", [False, True])
def test_output_and_gradients(dtype, with_norm):
    inputs = [torch.randn(5, heads, 24, device=DEVICE).to(dtype).requires_grad_() for heads in (10, 2)]
    cos, sin = torch.randn(2, 5, 24, device=DEVICE).to(dtype)
    grad_outputs = [torch.randn_like(x) for x in inputs]
    qk_norm = rope_ref.QKNorm(*torch.randn(2, 24, device=DEVICE).to(dtype), eps=0.1) if with_norm else None
    results = [
        (*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs))
        for outputs in (rope(*inputs, cos, sin, qk_norm, DEVICE_INFO), rope_ref.rope(*inputs, cos, sin, qk_norm))
    ]
    assert max(map(relative_error, *results)) < TOLERANCE[dtype]
