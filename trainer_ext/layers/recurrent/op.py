"""`RecurrentOp`: the part of a layer that carries a state, which the batch's `recurrence` backend runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...kernels.recurrent.segments import Segments
from ...kernels.recurrent.slots_ref import SlotStates, StateSpec
from ..forward_batch import current_batch
from ..overrides import HFModule, override_forward

States = tuple[Tensor, ...]  # For each of an op's specs [segments, *shape], or else empty.


class RecurrentOp(ABC):
    """An op reads its module's weights at each call, since FSDP and PEFT replace them. Inputs are [tokens, ...]."""

    def __init__(self, module: HFModule) -> None:
        self.module = module
        self.batch_invariant = False  # Whether `forward` and `decode` must give the same bits.

    @abstractmethod
    def state_specs(self) -> tuple[StateSpec, ...]:
        """Return what one sequence carries."""

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """Return the weights that the op reads."""

    @abstractmethod
    def empty_output(self, *inputs: Tensor) -> Tensor:
        """Return an uninitialized tensor like the output for these inputs."""

    @abstractmethod
    def forward(
        self, segments: Segments, *inputs: Tensor, initial_states: States = (), output_final_states: bool = False
    ) -> tuple[Tensor, States]:
        """Return the output, and each segment's final states if asked for. Gradients reach every tensor.

        A root begins with its row of `initial_states`, or else begins a sequence. Any other segment goes on from the
        final states of its prefix.
        """

    @abstractmethod
    def decode(self, states: tuple[SlotStates, ...], *inputs: Tensor) -> Tensor:
        """Run one token of each row, update the states in their slots, and return the output.

        A CUDA graph can hold it. A row without a slot changes no state, and its output is finite.
        """


def given_states(*states: Tensor | None) -> States:
    """Return the final states of an op's kernels, which are None unless they were asked for."""
    return tuple(state for state in states if state is not None)


# From an op, the batch's backend and hidden states [tokens, hidden] to the module's output, of the same shape.
Mixer = Callable[[Any, Callable[..., Tensor], Tensor], Tensor]


def use_recurrent_op(op: RecurrentOp, mixer: Mixer) -> bool:
    """Make `mixer` the forward of the op's module, for batches with a `recurrence`. Return whether it is."""
    return override_forward(op.module, _mixer_forward, op, mixer)


def _mixer_forward(
    module: HFModule, op: RecurrentOp, mixer: Mixer, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    batch = current_batch()
    if batch is None or batch.recurrence is None:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    return mixer(op, batch.recurrence, hidden_states.flatten(0, 1)).view(hidden_states.shape)


def _own_ops(module: nn.Module) -> list[RecurrentOp]:
    """Return the ops that `override_forward` has bound to the module's forward."""
    forward = vars(module).get("forward")
    return [each for each in forward.args if isinstance(each, RecurrentOp)] if isinstance(forward, partial) else []


def recurrent_ops(model: nn.Module) -> list[RecurrentOp]:
    """Return the ops of a model or a layer, in the order of its modules."""
    return [op for module in model.modules() for op in _own_ops(module)]


def all_recurrences_are_ours(decoder: nn.Module) -> bool:
    """Return whether the decoder has recurrent ops, and no convolution outside the modules that they belong to."""
    owners = [op.module for op in recurrent_ops(decoder)]
    covered = {module for owner in owners for module in owner.modules()}
    return bool(owners) and all(module in covered for module in decoder.modules() if isinstance(module, nn.Conv1d))
