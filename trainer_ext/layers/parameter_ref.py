"""A reference to a parameter, through which loading and sharding replace it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..kernels.operands import Weight
from ..kernels.quant import quant_ref
from .experts import is_experts
from .quantized_tensor import QuantizedTensor


@dataclass(frozen=True)
class ParameterRef:
    """A parameter's module and attribute name, with its logical shape and dtype."""

    module: nn.Module
    attribute: str
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "ParameterRef":
        """Return a reference to the model's parameter of that name."""
        path, _, attribute = name.rpartition(".")
        parameter = model.get_parameter(name)
        return cls(model.get_submodule(path), attribute, parameter.shape, parameter.dtype)

    @property
    def transposed(self) -> bool:
        """Whether the parameter is [E, in, out]."""
        return is_experts(self.module) and bool(self.module.is_transposed)

    @property
    def parts(self) -> int:
        """The projections that are concatenated along the output dimension: 2 for gate and up, or else 1."""
        return 2 if self.attribute == "gate_up_proj" and self.module.is_concatenated else 1

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """The shape as the kernels take it: [E, out, in], where E is 1 for a dense layer."""
        count, rows, columns = (1, *self.shape)[-3:]
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    def for_experts(self, experts: slice) -> "ParameterRef":
        """Return a reference to the same parameter, with the shape of a slice of its experts."""
        return replace(self, shape=torch.Size((experts.stop - experts.start, *self.shape[1:])))

    def set_quantized(self, weight: Weight, fp8_activations: bool) -> None:
        """Replace the parameter by a frozen `QuantizedTensor` over `weight`."""
        tensor = QuantizedTensor(weight, self.shape, self.dtype, fp8_activations)
        setattr(self.module, self.attribute, nn.Parameter(tensor, requires_grad=False))

    def set_dequantized(self, weight: Weight) -> None:
        """Replace the parameter by the float values of a quantized weight."""
        stack = torch.stack([quant_ref.dequantize(weight, expert).to(self.dtype) for expert in range(len(weight.data))])
        self.set_floats(stack)

    def set_floats(self, stack: Tensor) -> None:
        """Replace the parameter by float values of shape `stack_shape`."""
        values = (stack.mT if self.transposed else stack).reshape(self.shape).contiguous()
        setattr(self.module, self.attribute, nn.Parameter(values))
