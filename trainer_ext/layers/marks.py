"""What a CUDA graph of some modules has baked in, cheap enough to compare before each use."""

from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn


def walk(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` by level, in a fraction of the time. A shared module may come twice."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def fingerprint(modules: list[Any]) -> list[Any]:
    """Addresses, and which adapters apply at what scale."""
    marks: list[Any] = list(map(type, modules))
    for module in modules:
        if module._parameters or module._buffers:
            tensors = (*module._parameters.values(), *module._buffers.values())
            marks += [getattr(t, "codes", t).data_ptr() for t in tensors if t is not None]
        if packed := vars(module).get("packed"):
            marks.append((packed.a.data_ptr(), packed.b.data_ptr(), packed.a.shape, packed.scale))
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            state = module.disable_adapters, getattr(module, "merged", False), repr(getattr(module, "scaling", None))
            marks.append((tuple(module.active_adapters), *state))
    return marks
