"""Linear layers that run on our kernels, with a quantized weight or with LoRA fused in."""

import torch
from torch import Tensor, nn

from ..kernels.operands import Lora, Projection
from ..platforms import decode_ops, ops
from .forward_batch import current_batch, in_batch_invariant_mode
from .quantized_tensor import QuantizedTensor, quantizes_activations, stored_weight


class Linear(nn.Linear):
    """An `nn.Linear` whose weight may be a `QuantizedTensor`."""

    def forward(self, x: Tensor) -> Tensor:
        # Without bf16 instructions, a CPU takes 80 times longer over torch's input gradient than over our reference's.
        is_16_bit_on_cpu = x.is_cpu and self.weight.itemsize == 2
        # cuBLAS chooses its order of summation by the number of rows.
        avoids_torch = is_16_bit_on_cpu or in_batch_invariant_mode()
        if isinstance(self.weight, QuantizedTensor) or (avoids_torch and self.is_frozen()):
            return self.project(x)
        return super().forward(x)

    def is_frozen(self) -> bool:
        """Return whether this forward needs no gradient for the weight or the bias."""
        trained = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return not (trained and torch.is_grad_enabled())

    def projection(self, lora: Lora | None = None) -> Projection:
        """Return the kernels' operands. They give a bias no gradient, so a trained one is left out."""
        bias = self.bias[None] if self.bias is not None and self.is_frozen() else None
        return Projection(stored_weight(self.weight), lora, bias)

    def project(self, x: Tensor, lora: Lora | None = None) -> Tensor:
        """Apply the frozen weight and an adapter in one kernel."""
        projection = self.projection(lora)
        x = x.to(self.weight.dtype)
        if uses_skinny_gemm(self.weight) and (y := decode_ops.skinny_linear(x.reshape(-1, x.shape[-1]), [projection])):
            return decode_ops.finished(y).view(*x.shape[:-1], -1)
        with torch.autocast(x.device.type, enabled=False):
            output = ops.linear(x, projection, quantizes_activations(self.weight), in_batch_invariant_mode())
        return output if self.bias is None or projection.bias is not None else output + self.bias


def uses_skinny_gemm(weight: Tensor) -> bool:
    """Return whether the running forward is a decode step that may split this weight's K. That GEMM has no W8A8."""
    batch = current_batch()
    if batch is None or not batch.is_decode or batch.batch_invariant:
        return False
    return ops.uses_triton(weight.device) and not quantizes_activations(weight)


def use_our_linears(model: nn.Module) -> None:
    """Change each `nn.Linear` but LoRA's own into a `Linear`, in place."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and ".lora_" not in name:
            module.__class__ = Linear
