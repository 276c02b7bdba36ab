"""A forward for dense MLPs and shared experts, with gate and up side by side and the activation in one kernel."""

from typing import NamedTuple

from torch import Tensor, nn

from ..kernels.operands import Activation
from ..log import log_once
from ..platforms import decode_ops, ops
from .activations import find_activation
from .forward_batch import current_batch
from .merged_linear import merged_linear
from .overrides import HFModule, can_bypass, override_forward


class _Children(NamedTuple):
    """What an MLP calls its submodules. `inputs` are gate and up, or one projection for both or for up alone."""

    inputs: tuple[str, ...]
    output: str
    function: str | None  # None if the forward calls silu itself.
    gated: bool = True

    def names(self) -> set[str]:
        return {*self.inputs, self.output, *([self.function] if self.function else [])}


_KNOWN_CHILDREN = (
    _Children(("gate_proj", "up_proj"), "down_proj", "act_fn"),
    _Children(("w1", "w3"), "w2", None),
    _Children(("input_linear",), "output_linear", "activation"),
    _Children(("up_proj",), "down_proj", "act_fn", gated=False),
)


def _fused_mlp_forward(
    mlp: HFModule, children: _Children, function: nn.Module | None, activation: Activation, x: Tensor
) -> Tensor:
    """Run the MLP, whose submodule `function` was found to be `activation`. A plain call takes the stock forward."""
    if current_batch() is None or not ops.uses_triton(x.device):
        return type(mlp).forward(mlp, x)
    modules = mlp._modules
    if function is not None and not (modules[children.function] is function and can_bypass(function)):
        log_once("An MLP's activation is not fused, because it is hooked or replaced.")
        return type(mlp).forward(mlp, x)
    inputs = [modules[name] for name in children.inputs]
    if preact := merged_linear(x, *inputs):
        hidden = decode_ops.activate(preact, activation).view(*x.shape[:-1], -1)
    else:
        projected = ops.run_on_parallel_streams(x, *inputs)
        if children.gated and len(projected) == 1:
            projected = list(projected[0].chunk(2, -1))
        hidden = ops.act_and_mul(projected[0], projected[1] if children.gated else None, activation)
    return modules[children.output](hidden)


def fuse_mlp(mlp: HFModule) -> None:
    """Give the fused forward to a module that is known to compute `output(function(gate) * up)` or its ungated form."""
    children = next((each for each in _KNOWN_CHILDREN if each.names() == set(mlp._modules)), None)
    if children is None:
        return
    function = mlp._modules.get(children.function)
    activation: Activation | None = Activation()
    if function is not None:
        activation = None if function.state_dict() else find_activation(function, "ungated", function)
    # A limit in the function alone is not one on up too.
    if activation is None or activation.limit:
        log_once(f"The activation of {type(mlp).__name__} is not fused, because the kernels do not have it.")
        return
    activation = activation._replace(layout="concatenated" if children.gated else "ungated")
    override_forward(mlp, _fused_mlp_forward, children, function, activation)
