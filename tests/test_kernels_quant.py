"""The quantization of weights, and of activations for W8A8."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, relative_error

from trainer_ext.kernels.quant.quant_ref import fake_quantize_activations, quantize

pytest.importorskip("triton")
from trainer_ext.kernels.quant.quant import quantize_activations


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [9, 700])
def test_quantized_activations_match_the_reference(tokens):
    x = torch.randn(tokens, 384, device=DEVICE).bfloat16()
    data, scale = quantize_activations(x, DEVICE_INFO)
    assert relative_error(data.float() * scale.repeat_interleave(128, 1), fake_quantize_activations(x)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_the_cpu_and_the_gpu_quantize_alike(format):
    matrices = (0.02 * torch.randn(16, 512, 512)).bfloat16()
    on_gpu = quantize(matrices.cuda(), format).map(torch.Tensor.cpu)
    torch.testing.assert_close(on_gpu.tensors(), quantize(matrices, format).tensors(), atol=0, rtol=0)
