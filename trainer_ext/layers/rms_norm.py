"""RMSNorm in one kernel, alone or fused with the residual add before it."""

from torch import Tensor, nn

from ..kernels.operands import needs_grad
from ..kernels.rms_norm_ref import BlockOutput, Norm, add_to_residual
from ..platforms import decode_ops, norm_ops
from .overrides import can_bypass


class RMSNorm(nn.Module):
    """Stands in for a family's RMSNorm, which launches about seven kernels. `Norm` describes the arguments.

    Its output has the narrower dtype of the input and the weight, which is that of the layers after it.
    """

    def __init__(
        self,
        weight: nn.Parameter | None,
        variance_epsilon: float,
        zero_centered: bool = False,
        group_size: int | None = None,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.variance_epsilon = variance_epsilon
        self.zero_centered = zero_centered
        self.group_size = group_size

    def operands(self) -> Norm:
        return Norm(self.weight, self.variance_epsilon, self.zero_centered, self.group_size)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.operands()
        if norm.weight is not None and norm.weight.itemsize < x.itemsize:
            x = x.to(norm.weight.dtype)
        return norm_ops.rms_norm(x, norm)

    def add_and_norm(self, residual: Tensor, output: BlockOutput) -> tuple[Tensor, Tensor]:
        """Add a block's output to the residual, and return the sum and its norm, without gradients."""
        if residual.dtype == output.x.dtype:
            return norm_ops.fused_add_rms_norm(residual, output, self.operands())
        total = add_to_residual(residual, output._replace(x=decode_ops.finished(output.x)))
        return total, self(total)


def frozen_norm(module: nn.Module) -> Norm | None:
    """Return the operands of a norm that another kernel may apply. None if it is trained, adapted or hooked."""
    if type(module) is RMSNorm and can_bypass(module) and not needs_grad(module.weight):
        return module.operands()
    return None
