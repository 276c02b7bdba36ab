"""Put the trainer's own model into the state that rollouts need, and take it out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from ..kernels.operands import Lora
from ..layers.lora import LoraLinear, ParamWrapper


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
def rollout_mode(model: Any, copies: dict[str, Lora]) -> Iterator[None]:
    """No gradients, dropout or autocast, fp32 logits, and adapters packed once.

    CUDA graphs hold the addresses in `copies`, so they are refreshed in place.
    """
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), torch.autocast(model.device.type, enabled=False)):
            stack.enter_context(context)
        modules, own_dtype = dict(model.named_modules()), model.dtype
        training = [module for module in modules.values() if module.training]
        stack.callback(lambda: [vars(module).update(training=True) for module in training])
        for module in training:
            vars(module)["training"] = False
        if isinstance(head := model.get_output_embeddings(), nn.Linear):
            name = next(name for name, module in modules.items() if module is head)
            stack.callback(model.set_submodule, name, head)
            model.set_submodule(name, Fp32Head(head))
        for name, module in modules.items():
            usable = isinstance(module, ParamWrapper) or (isinstance(module, LoraLinear) and module.fusable())
            if usable and (lora := module.factors()):
                dtype = torch.float32 if lora.a.is_cpu else own_dtype
                vars(module)["packed"] = copies[name] = _refreshed(copies.get(name), lora, dtype)
                stack.callback(vars(module).pop, "packed", None)
        yield


def _refreshed(copy: Lora | None, lora: Lora, dtype: torch.dtype) -> Lora:
    if copy is None or (copy.a.shape, copy.a.device, copy.a.dtype) != (lora.a.shape, lora.a.device, dtype):
        copy = Lora(lora.a.new_empty(lora.a.shape, dtype=dtype), lora.b.new_empty(lora.b.shape, dtype=dtype), 0.0)
    return Lora(copy.a.copy_(lora.a), copy.b.copy_(lora.b), lora.scale)


def fingerprint(model: nn.Module) -> list[Any]:
    """Everything that a captured graph has baked in: addresses, and which adapters apply at what scale."""
    marks: list[Any] = []
    for module in model.modules():
        tensors = (*module._parameters.values(), *module._buffers.values())
        marks += [type(module), *(getattr(t, "codes", t).data_ptr() for t in tensors if t is not None)]
        if packed := vars(module).get("packed"):
            marks.append((packed.a.data_ptr(), packed.b.data_ptr(), packed.a.shape, packed.scale))
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            state = module.disable_adapters, getattr(module, "merged", False), repr(getattr(module, "scaling", None))
            marks.append((tuple(module.active_adapters), *state))
        elif isinstance(module, Fp32Head):
            marks.append(module.weight.data_ptr())
    return marks
