"""A layer's GEMMs, described without its weights."""

from dataclasses import dataclass

import torch

from ..kernels.gemm.config import DENSE_GRAD, UP, UP_GRAD, W8A8_ROLES, GemmProblem, GemmRole, LayerShape
from ..kernels.operands import Activation


@dataclass(frozen=True)
class Layer:
    """A table's shape, and what else decides which kernels can run it. A dense layer needs no `hidden` or `top_k`."""

    shape: LayerShape
    hidden: int = 0
    top_k: int = 1
    activation: Activation | None = None
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    column_major: bool = False  # Float weights are stored as [E, K, N].
    other_fp8_scales: bool = False  # FP8 weights are not in blocks of 128 by 128.

    def problem(self, role: GemmRole, num_tokens: int, rank: int) -> GemmProblem:
        """Return one of the layer's GEMMs as the launcher will see it."""
        shape = self.shape
        format = "plain" if shape.format in ("bf16", "fp32") else shape.format
        is_up = role in (UP, W8A8_ROLES[UP.name])
        parts = 1
        if role.dense:
            weight_shape = 1, shape.n, shape.k
        elif self.activation and (is_up or role == UP_GRAD):
            weight_shape = shape.num_experts, 2 * shape.n if self.activation.gated else shape.n, self.hidden
            parts = 1 if format == "plain" else self.activation.parts
        else:
            weight_shape = shape.num_experts, self.hidden, shape.n
        return GemmProblem(
            role=role,
            m=num_tokens * self.top_k,
            weight_shape=weight_shape,
            weight_format=format,
            parts=parts,
            dtype=self.dtype,
            rank=rank,
            bias=self.bias and role not in (UP_GRAD, DENSE_GRAD),
            activation=self.activation if is_up else None,
            hopper_layout=not (self.column_major or self.other_fp8_scales),
        )
