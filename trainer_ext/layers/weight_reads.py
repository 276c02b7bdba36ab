"""Find the linear layers whose weight a model's code reads itself, as a Mamba mixer does for its fused kernel.

Such a read goes around the layer's forward, so it can neither dequantize a weight nor add an adapter.
"""

import dis
import inspect
from functools import cache
from types import FunctionType

from torch import nn

# A read of one of these needs no values.
METADATA = {"device", "dtype", "is_cuda", "ndim", "requires_grad", "shape", "size"}


def directly_read_layers(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose `weight` their parent's forward reads."""
    return {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if name in _children_read(type(parent))  # type: ignore[arg-type]
    }


@cache
def _children_read(module_class: type) -> frozenset[str]:
    """Return each NAME for which the class's forward, or a method that it calls, evaluates `.NAME.weight`."""
    if module_class.__module__.startswith(("torch.", "peft.", "trainer_ext.")):
        return frozenset()
    children = set()
    methods = ["forward"]
    for method in methods:
        function = inspect.getattr_static(module_class, method, None)
        if not isinstance(function, FunctionType):
            continue
        attributes = [
            instruction.argval if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            for instruction in dis.get_instructions(inspect.unwrap(function))
            if instruction.opname != "EXTENDED_ARG"
        ]
        methods += {name for name in attributes if name and name not in methods}
        for child, attribute, following in zip(attributes, attributes[1:], attributes[2:], strict=False):
            if child and attribute == "weight" and following not in METADATA:
                children.add(child)
    return frozenset(children)
