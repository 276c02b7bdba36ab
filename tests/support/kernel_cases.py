"""Operands for the kernels, and the naive fp64 MoE layer that they are checked against.

On a GPU the kernels run. Elsewhere they are interpreted.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from trainer_ext.kernels.gemm.config import LayerShape, fit_to_problem, table_format
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.moe import fused_moe_ref
from trainer_ext.kernels.operands import Activation, DeviceInfo, Lora, Projection, Weight
from trainer_ext.kernels.quant.quant_ref import dequantize, quantize
from trainer_ext.platforms.capabilities import device_info
from trainer_ext.platforms.device import default_device, detect

DEVICE = default_device()
DEVICE_INFO = DeviceInfo("interpreter", 2**18) if DEVICE.type == "cpu" else device_info(detect(DEVICE))
H100_INFO = DeviceInfo("NVIDIA H100 80GB HBM3", 232_448, native_fp8=True, hopper=True, num_sms=132)
# Relative error in norm, against fp64 on the same (dequantized) weights.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
# Against the W8A8 reference. A bf16 ulp in the hidden states moves some of them to the next FP8 value.
W8A8_TOLERANCE = 3e-2
# Up, down, and the gradient of each one's input.
GEMMS_PER_STEP = 4
# Triton's interpreter computes bf16 wrongly.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
HALF = torch.float16 if DEVICE.type == "cpu" else torch.bfloat16
SWIGLU = Activation()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


@pytest.fixture
def nan_filled_memory(monkeypatch):
    """Make torch.empty fill with NaN, so that a read of unwritten memory shows."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(4, device=DEVICE).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@contextmanager
def recorded_launches(run=True, arguments=False):
    """Yield a list that gets the name of each kernel that is launched. Without `run`, none of them runs.

    With `arguments`, it gets pairs of the name and the keyword arguments.
    """
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    names = []

    def recording(original):
        def record(kernel, *args, **kwargs):
            names.append((kernel.fn.__name__, kwargs) if arguments else kernel.fn.__name__)
            return original(kernel, *args, **kwargs) if run else None

        return record

    with ExitStack() as stack:
        for kind in (JITFunction, InterpretedFunction):
            stack.enter_context(patch.object(kind, "run", recording(kind.run)))
        yield names


def make_dispatcher(shape, config=None, fp8_activations=False, device_info=DEVICE_INFO):
    """Return a dispatcher with no tile table or, given `config`, one that runs everything with that config."""
    pytest.importorskip("triton")
    from trainer_ext.kernels.gemm.dispatch import GemmDispatcher

    selector = GemmSelector(shape, device_info)
    if config:
        selector.select = lambda problem: fit_to_problem(config, problem, device_info.shared_memory)
    return GemmDispatcher(selector, device_info, fp8_activations)


def random_projection(num_experts, n, k, rank, dtype, format="plain", parts=1, bias=False, device=DEVICE):
    matrices = torch.randn(num_experts, n, k, device=device) / k**0.5
    matrices[:, : n // 2] *= 1.7  # Gate and up get different scales.
    weight = Weight(matrices.to(dtype)) if format == "plain" else quantize(matrices, format, parts)
    lora = None
    if rank:
        a = torch.randn(num_experts, rank, k, device=device) / k**0.5
        b = torch.randn(n, rank, num_experts, device=device) / rank**0.5  # Strided, as PEFT holds it.
        lora = Lora(a.requires_grad_(), b.permute(2, 1, 0).requires_grad_(), 0.7)
    return Projection(weight, lora, torch.randn(num_experts, n, device=device).to(dtype) if bias else None)


def naive_linear(x, projection, expert=0):
    """Apply one expert in fp64, with W + BA built."""
    weight, lora, bias = projection
    matrix = dequantize(weight, expert).double()
    if lora:
        matrix = matrix + lora.scale * lora.b[expert].double().T @ lora.a[expert].double()
    y = x.double() @ matrix.T
    return y if bias is None else y + bias[expert].double()


@dataclass
class MoECase:
    """The operands of one call of the MoE op."""

    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    up: Projection
    down: Projection
    activation: Activation

    @classmethod
    def random(
        cls,
        tokens=19,
        experts=5,
        top_k=2,
        hidden=72,
        intermediate=40,
        ranks=(3, 5),
        dtype=torch.float32,
        format="plain",
        activation=SWIGLU,
        bias=False,
        device=DEVICE,
    ):
        scores, topk_ids = torch.randn(tokens, experts, device=device).topk(top_k)
        up_n = 2 * intermediate if activation.gated else intermediate
        return cls(
            x=torch.randn(tokens, hidden, device=device).to(dtype).requires_grad_(),
            topk_ids=topk_ids,
            topk_weights=scores.sigmoid().to(dtype).requires_grad_(),
            up=random_projection(experts, up_n, hidden, ranks[0], dtype, format, activation.parts, bias, device),
            down=random_projection(experts, hidden, intermediate, ranks[1], dtype, format, 1, bias, device),
            activation=activation,
        )

    @property
    def operands(self):
        return self.x, self.topk_ids, self.topk_weights, self.up, self.down, self.activation

    def leaves(self):
        """Return the tensors that get a gradient, by name."""
        leaves = {"x": self.x, "topk_weights": self.topk_weights}
        for name, projection in (("up", self.up), ("down", self.down)):
            if projection.lora:
                leaves |= {f"{name} A": projection.lora.a, f"{name} B": projection.lora.b}
        return leaves

    def run_kernels(self, padding_mask=None, before_output=None, **dispatcher_options):
        num_experts, _, intermediate = self.down.weight.shape
        shape = LayerShape(num_experts, intermediate, format=table_format(self.down.weight.format, self.x.dtype))
        gemm = make_dispatcher(shape, **dispatcher_options)
        from trainer_ext.kernels.moe.fused_moe import fused_moe

        return fused_moe(*self.operands, gemm, padding_mask, before_output)

    def run_reference(self, **options):
        return fused_moe_ref.fused_moe(*self.operands, **options)

    def run_naive(self):
        """Run every expert on every token, in fp64."""
        return sum(
            (self.topk_weights.double() * (self.topk_ids == expert)).sum(1, keepdim=True)
            * naive_linear(self.activation(naive_linear(self.x, self.up, expert)), self.down, expert)
            for expert in range(self.up.weight.shape[0])
        )

    def output_and_grads(self, y):
        """Return `y` and the leaves' gradients by name, for a fixed random gradient of `y`."""
        grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(self.x.dtype).to(y)
        leaves = self.leaves()
        grads = torch.autograd.grad(y, list(leaves.values()), grad_output)
        return {"y": y, **dict(zip(leaves, grads, strict=True))}

    def check(self, y, expected=None, tolerance=None):
        """Assert that `y` and every gradient match those of `expected`, by default the naive layer's."""
        wanted = self.output_and_grads(self.run_naive() if expected is None else expected)
        errors = {name: relative_error(value, wanted[name]) for name, value in self.output_and_grads(y).items()}
        assert all(error < (tolerance or TOLERANCE[self.x.dtype]) for error in errors.values()), errors


def check_on_hopper_gemm(case, w8a8):
    with recorded_launches() as launches:
        if w8a8:
            case.check(case.run_kernels(fp8_activations=True), case.run_reference(fp8_activations=True), W8A8_TOLERANCE)
        else:
            case.check(case.run_kernels())
    assert launches.count("_hopper_gemm_kernel") == GEMMS_PER_STEP
