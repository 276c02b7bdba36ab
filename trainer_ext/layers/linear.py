"""Linear layers that run on our kernels, with a quantized weight or with LoRA fused in."""

import torch
from torch import Tensor, nn

from ..kernels.operands import Lora, Projection
from ..platforms import ops
from .quantized_tensor import QuantizedTensor, quantizes_activations, stored_weight


class Linear(nn.Linear):
    """An `nn.Linear` whose weight may be a `QuantizedTensor`."""

    def forward(self, x: Tensor) -> Tensor:
        # Without bf16 instructions, a CPU takes 80 times longer over torch's input gradient than over our reference's.
        is_16_bit_on_cpu = x.is_cpu and self.weight.itemsize == 2
        if isinstance(self.weight, QuantizedTensor) or (is_16_bit_on_cpu and self.is_frozen()):
            return self.project(x)
        return super().forward(x)

    def is_frozen(self) -> bool:
        """Return whether this forward needs no gradient for the weight or the bias."""
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return not (trained and torch.is_grad_enabled())

    def project(self, x: Tensor, lora: Lora | None = None) -> Tensor:
        """Apply the frozen weight and an adapter in one kernel."""
        # The kernel gives a bias no gradient, so a trainable one is added after it.
        bias_is_trained = self.bias is not None and not self.is_frozen()
        fused_bias = None if self.bias is None or bias_is_trained else self.bias[None]
        projection = Projection(stored_weight(self.weight), lora, fused_bias)
        with torch.autocast(x.device.type, enabled=False):
            y = ops.linear(x.to(self.weight.dtype), projection, quantizes_activations(self.weight))
        return y + self.bias if bias_is_trained else y


def use_our_linears(model: nn.Module) -> None:
    """Change each `nn.Linear` but LoRA's own into a `Linear`, in place."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and ".lora_" not in name:
            module.__class__ = Linear
