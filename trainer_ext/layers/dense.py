"""Linear layers that can hold quantised weights, and RMS norms in one kernel."""

import torch
from torch import Tensor, nn

from ..backends import ops
from ..formats.tensor import QuantisedTensor, rounds_activations, stored_weight
from ..kernels.operands import Lora, Projection


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # A CPU without bf16 instructions takes 80 times longer over a bf16 input gradient than the twin does.
        if isinstance(self.weight, QuantisedTensor) or (x.is_cpu and self.weight.itemsize == 2 and self.frozen()):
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


class RMSNorm(nn.Module):
    """Replaces the seven kernels of the Llama-style norm with torch's fused one."""

    def __init__(self, weight: nn.Parameter, variance_epsilon: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return ops.rms_norm(x.to(self.weight.dtype), self.weight, self.variance_epsilon)

    def of_sum(self, x: Tensor, addend: Tensor) -> tuple[Tensor, Tensor]:
        """The sum and its norm, without gradients."""
        if x.dtype == addend.dtype == self.weight.dtype and ops.uses_triton(x.device):
            return ops.fused_add_rms_norm(x, addend, self.weight, self.variance_epsilon)
        return (total := x + addend), self(total)


def _is_llama_norm(module: nn.Module) -> bool:
    """Families copy that norm under their own names, some with changes. Identical code is the test."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    if not type(module).__name__.endswith("RMSNorm") or isinstance(module, RMSNorm):
        return False
    theirs, ours = type(module).forward.__code__, LlamaRMSNorm.forward.__code__
    same = all(getattr(theirs, part) == getattr(ours, part) for part in ("co_code", "co_names", "co_consts"))
    hooked = module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook")
    return same and not hooked and module.get_parameter("weight").ndim == 1


def use_our_dense_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and ".lora_" not in name:
            module.__class__ = Linear
        elif _is_llama_norm(module):
            model.set_submodule(name, RMSNorm(module.weight, module.variance_epsilon))  # type: ignore[arg-type]
