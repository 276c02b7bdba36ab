"""Put the trainer's own model into the state that rollouts need, and take it out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.operands import Lora
from ..layers.lora import LoraLinear, ParamWrapper
from ..layers.marks import walk


class Fp32Head(nn.Module):
    """The output layer with no rounding of its sums: bf16 logits are a large part of the rollout's mismatch."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        # Only CUDA multiplies 16-bit operands into an fp32 result.
        self.weight = head.weight.detach() if head.weight.is_cuda else head.weight.detach().float()
        self.bias = head.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.weight.dtype)
        wide = {} if self.weight.dtype == torch.float32 else {"out_dtype": torch.float32}
        logits = torch.mm(rows, self.weight.T, **wide).unflatten(0, x.shape[:-1])  # type: ignore[call-overload]
        return logits if self.bias is None else logits + self.bias


@contextmanager
def rollout_mode(model: Any, copies: dict[int, Lora]) -> Iterator[list[nn.Module]]:
    """No gradients, dropout or autocast, fp32 logits, and adapters packed once. It gives the model's modules.

    CUDA graphs hold the addresses in `copies`, so they are refreshed in place.
    """
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), torch.autocast(model.device.type, enabled=False)):
            stack.enter_context(context)
        modules, own_dtype = walk(model), model.dtype
        training = [module for module in modules if module.training]
        stack.callback(lambda: [vars(module).update(training=True) for module in training])
        for module in training:
            vars(module)["training"] = False
        if isinstance(head := model.get_output_embeddings(), nn.Linear):
            owner, name = next((m, name) for m in modules for name, child in m._modules.items() if child is head)
            stack.callback(setattr, owner, name, head)
            setattr(owner, name, Fp32Head(head))
        for place, module in enumerate(each for each in modules if isinstance(each, ParamWrapper | LoraLinear)):
            if (isinstance(module, ParamWrapper) or module.fusable()) and (lora := module.factors()):
                dtype = torch.float32 if lora.a.is_cpu else own_dtype
                module.__dict__["packed"] = copies[place] = _refreshed(copies.get(place), lora, dtype)
                stack.callback(module.__dict__.pop, "packed", None)
        yield modules


def _refreshed(copy: Lora | None, lora: Lora, dtype: torch.dtype) -> Lora:
    if copy is None or (copy.a.shape, copy.a.device, copy.a.dtype) != (lora.a.shape, lora.a.device, dtype):
        copy = Lora(lora.a.new_empty(lora.a.shape, dtype=dtype), lora.b.new_empty(lora.b.shape, dtype=dtype), 0.0)
    return Lora(copy.a.copy_(lora.a), copy.b.copy_(lora.b), lora.scale)
