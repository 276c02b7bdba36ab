"""What the expert op is given. Shapes: E experts, R rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Lora(NamedTuple):
    """Adds `scale * (x @ a[e].T) @ b[e]`, with `a` [E, R, in] and `b` [E, R, out]."""

    a: Tensor
    b: Tensor
    scale: float

    def packed(self, dtype: torch.dtype) -> "Lora":
        """The contiguous form that the kernels read. Tensors already in that form are not copied."""
        a, b = (t.to(dtype, memory_format=torch.contiguous_format).contiguous() for t in (self.a, self.b))
        return Lora(a, b, self.scale)

    def transposed(self) -> "Lora":
        return Lora(self.b, self.a, self.scale)


@dataclass(frozen=True)
class Weight:
    """A stack of frozen matrices, logically [E, out, in], as it is stored.

    `out` is `parts` equal matrices (gate, then up), and each part has its own scales.

    format  data                     scale                                       part_scale
    plain   float [E, out, in]
    fp8     E4M3 [E, out, in]        fp32 [E, parts * row blocks, column blocks]
    nvfp4   E2M1 [E, out, in / 2]    E4M3 [E, out, in / 16]                      fp32 [E, parts]
    mxfp4   E2M1 [E, out, in / 2]    E8M0 [E, out, in / 32]

    Codes and one-byte scales are held as uint8, with the first of two E2M1 codes in the low nibble.
    `block` is the rows and columns that one scale covers.
    """

    data: Tensor
    format: str = "plain"
    scale: Tensor | None = None
    part_scale: Tensor | None = None
    block: tuple[int, int] = (1, 1)
    parts: int = 1

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, columns = self.data.shape
        return experts, rows, columns * (2 if self.format.endswith("fp4") else 1)

    def tensors(self) -> dict[str, Tensor]:
        """The codes and whichever scales the format has, by field."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)


class Projection(NamedTuple):
    weight: Weight
    lora: Lora | None = None
    bias: Tensor | None = None  # [E, out]


@dataclass(frozen=True)
class Activation:
    """One of the activations that the kernels fuse.

    swiglu   silu(gate) * up, with all gate columns before the up columns
    clamped  gpt-oss: g * sigmoid(alpha * g) * (u + 1), clamped to `limit`, with gate and up interleaved
    relu2    relu(x) ** 2, with no gate
    """

    kind: str = "swiglu"
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    def __call__(self, pre: Tensor) -> Tensor:
        if self.kind == "relu2":
            return pre.relu().square()
        if self.kind == "swiglu":
            gate, up = pre.chunk(2, -1)
            return torch.nn.functional.silu(gate) * up
        gate, up = pre[..., ::2].clamp(max=self.limit), pre[..., 1::2].clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + 1)


NO_ACTIVATION = Activation("none")
