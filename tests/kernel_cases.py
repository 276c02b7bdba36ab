"""Random operands for the kernels, and the naive fp64 expert layer that they are checked against."""

from dataclasses import dataclass

import pytest
import torch

from trainer_ext.backends.capabilities import chip
from trainer_ext.backends.device import default_device, detect
from trainer_ext.backends.ops import table_format
from trainer_ext.kernels import experts_torch
from trainer_ext.kernels.codes import decode, encode
from trainer_ext.kernels.operands import Activation, Lora, Projection, Weight
from trainer_ext.kernels.tiles import Chip, Shape, Tiles

DEVICE = default_device()
CHIP = Chip("interpreter", 2**18) if DEVICE.type == "cpu" else chip(detect(DEVICE))
# Relative error in norm, against fp64 on the same (decoded) weights.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
# Triton's interpreter computes bf16 wrongly.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
HALF = torch.float16 if DEVICE.type == "cpu" else torch.bfloat16


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def launcher(shape, dtype, tile=None, fp8_activations=False, chip=CHIP):
    pytest.importorskip("triton")
    from trainer_ext.kernels.experts_triton import Launcher
    from trainer_ext.kernels.project import STEPS

    measured = {step + mode: {1.0: tile} for step in STEPS for mode in ("", "_a8")} if tile else {}
    return Launcher(Tiles(shape, chip, dtype.itemsize, measured), fp8_activations, special=not tile)


def projection(experts, rows, columns, rank, dtype, format="plain", parts=1, bias=False, device=DEVICE):
    matrices = torch.randn(experts, rows, columns, device=device) / columns**0.5
    matrices[:, : rows // 2] *= 1.7  # Gate and up get different scales.
    weight = Weight(matrices.to(dtype)) if format == "plain" else encode(matrices, format, parts)
    lora = None
    if rank:
        a = torch.randn(experts, rank, columns, device=device) / columns**0.5
        b = torch.randn(rows, rank, experts, device=device) / rank**0.5  # Strided, as PEFT holds it.
        lora = Lora(a.requires_grad_(), b.permute(2, 1, 0).requires_grad_(), 0.7)
    return Projection(weight, lora, torch.randn(experts, rows, device=device).to(dtype) if bias else None)


@dataclass
class Layer:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    up: Projection
    down: Projection
    activation: Activation

    @classmethod
    def random(cls, tokens=19, experts=5, top_k=2, hidden=72, width=40, ranks=(3, 5), dtype=torch.float32,
               format="plain", activation=Activation(), bias=False, device=DEVICE):  # fmt: skip # noqa: B008
        scores, ids = torch.randn(tokens, experts, device=device).topk(top_k)
        parts = 2 if activation.kind == "swiglu" else 1
        return cls(
            torch.randn(tokens, hidden, device=device).to(dtype).requires_grad_(),
            ids,
            scores.sigmoid().to(dtype).requires_grad_(),
            projection(experts, width * (1 + activation.gated), hidden, ranks[0], dtype, format, parts, bias, device),
            projection(experts, hidden, width, ranks[1], dtype, format, 1, bias, device),
            activation,
        )

    def leaves(self):
        found = {"x": self.x, "weights": self.weights}
        for name, side in (("up", self.up), ("down", self.down)):
            if side.lora:
                found |= {f"{name} A": side.lora.a, f"{name} B": side.lora.b}
        return found

    def launcher(self, **options):
        count, _, width = self.down.weight.shape
        shape = Shape(count, width, format=table_format(self.down.weight.format, self.x.dtype))
        return launcher(shape, self.x.dtype, **options)

    def triton(self, run=None, **options):
        run = run or self.launcher(**options)
        from trainer_ext.kernels.experts_triton import experts

        return experts(self.x, self.ids, self.weights, self.up, self.down, self.activation, run)

    def twin(self, **options):
        return experts_torch.experts(self.x, self.ids, self.weights, self.up, self.down, self.activation, **options)

    def naive(self):
        """Every expert on every token, with W + BA built."""

        def apply(side, expert, rows):
            matrix = decode(side.weight, expert).double()
            if side.lora:
                matrix = matrix + side.lora.scale * side.lora.b[expert].double().T @ side.lora.a[expert].double()
            return rows @ matrix.T + (0 if side.bias is None else side.bias[expert].double())

        return sum(
            (self.weights.double() * (self.ids == expert)).sum(1, keepdim=True)
            * apply(self.down, expert, self.activation(apply(self.up, expert, self.x.double())))
            for expert in range(self.up.weight.shape[0])
        )

    def results(self, y):
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(self.x.dtype).to(y)
        leaves = self.leaves()
        return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad), strict=True))}

    def check(self, y, expected=None, tolerance=None):
        wanted = self.results(self.naive() if expected is None else expected)
        errors = {name: error(value, wanted[name]) for name, value in self.results(y).items()}
        assert all(value < (tolerance or TOLERANCE[self.x.dtype]) for value in errors.values()), errors
