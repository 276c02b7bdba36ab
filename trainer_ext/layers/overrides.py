"""Give a module a forward of ours, and tell when that is safe."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from torch import nn

# A module that transformers or PEFT defines. Its attributes differ by family, so no class describes them.
HFModule: TypeAlias = Any
# Their hooks only collect outputs and routes, and our forwards take care of both.
_OWN_HOOKS = ("transformers.utils.output_capturing", f"{__package__}.")
_KNOWN_CODE = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "trainer_ext.")


def is_stock(module: object, class_name: str) -> bool:
    """Return whether its class is transformers' own of that name. A subclass or a namesake may compute otherwise."""
    return type(module).__name__ == class_name and type(module).__module__.startswith("transformers.models.")


def find_submodule(module: nn.Module, *names: str) -> HFModule:
    """Return the submodule under the first of these names that the module has, or None."""
    return next((found for name in names if (found := module._modules.get(name)) is not None), None)


def override_of(module: nn.Module) -> Callable[..., Any] | None:
    """Return the function that stands in for the class's forward, whoever put it there."""
    forward = vars(module).get("forward")
    return forward.func if isinstance(forward, partial) else forward


def has_known_forward(module: nn.Module) -> bool:
    """Return whether the module's class and its forward are torch's, transformers' or ours."""
    sources = type(module).__module__, getattr(override_of(module) or type(module), "__module__", "")
    return all(source.startswith(_KNOWN_CODE) for source in sources)


def override_forward(module: nn.Module, forward: Callable[..., Any], *args: Any) -> bool:
    """Make `forward(module, *args, ...)` the module's forward, unless someone else's is there. Return whether it is."""
    if override_of(module) is None:
        module.forward = partial(forward, module, *args)
    return override_of(module) is forward


def has_foreign_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether someone else's hook expects one of these modules to be called."""
    for module in modules:
        if module._backward_hooks or module._backward_pre_hooks:
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
            if not all(str(getattr(hook, "__module__", None)).startswith(_OWN_HOOKS) for hook in hooks):
                return True
    return False


def can_bypass(module: nn.Module) -> bool:
    """Return whether a fused op may read the module's weights in place of calling it, and skip nobody's code."""
    return override_of(module) is None and not has_foreign_hooks([module])
