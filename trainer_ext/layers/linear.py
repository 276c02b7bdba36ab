"""Linear layers that can hold quantized weights."""

import torch
from torch import Tensor, nn

from ..kernels.operands import Lora, Projection
from ..platforms import ops
from .quantized_tensor import QuantizedTensor, rounds_activations, stored_weight


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # A CPU without bf16 instructions takes 80 times longer over a bf16 input gradient than the twin does.
        if isinstance(self.weight, QuantizedTensor) or (x.is_cpu and self.weight.itemsize == 2 and self.frozen()):
            return self.project(x)
        return super().forward(x)

    def frozen(self) -> bool:
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return not (trained and torch.is_grad_enabled())

    def project(self, x: Tensor, lora: Lora | None = None) -> Tensor:
        """The frozen weight and an adapter in one kernel."""
        bias = None if self.bias is None else self.bias[None]
        outside = bias is not None and not self.frozen()
        projection = Projection(stored_weight(self.weight), lora, None if outside else bias)
        with torch.autocast(x.device.type, enabled=False):
            y = ops.linear(x.to(self.weight.dtype), projection, rounds_activations(self.weight))
        return y + self.bias if outside else y


def use_our_linears(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Linear and ".lora_" not in name:
            module.__class__ = Linear
