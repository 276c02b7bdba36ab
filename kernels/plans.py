"""Note which kernels an op launches, and repeat that for operands of the same kind.

On a few thousand tokens, choosing tiles and binding arguments takes the host longer than the kernels take the GPU, and
every layer of a model makes the same choices. Unlike a CUDA graph, a plan holds no memory and serves all the layers.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .launch_triton import listener
from .operands import Weight

Later = list[Callable[[], Any]]


@dataclass
class _Call:
    """Tensors live in numbered slots, the operands first. `holes` says which arguments come from them, and how."""

    function: Callable[..., Any]
    arguments: list[Any]
    holes: list[tuple[int, int, Callable[[Tensor], Any] | None]] = field(default_factory=list)
    new: list[tuple[int, torch.Size, torch.dtype]] = field(default_factory=list)
    spent: list[int] = field(default_factory=list)


@dataclass
class _Plan:
    seen: bool = False
    halves: tuple[list[_Call], list[_Call]] | None = None


@lru_cache(maxsize=256)
def _plan(*kind: Hashable) -> _Plan:
    return _Plan()


def _kind(operand: Any, tensors: list[Tensor]) -> Hashable:
    """All that a launch may depend on. The operand's tensors are added to `tensors`."""
    if isinstance(operand, Weight):
        operand = tuple(vars(operand).values())
    if isinstance(operand, tuple):
        return tuple([_kind(each, tensors) for each in operand])
    if isinstance(operand, Tensor):
        tensors.append(operand)
        return operand.shape, operand.stride(), operand.dtype, operand.data_ptr() % 16
    return operand


def _play(calls: list[_Call], slots: dict[int, Tensor], device: torch.device) -> Any:
    result = None
    for call in calls:
        arguments = call.arguments.copy()  # This lets go of the last call's tensors, so it comes first.
        for slot, shape, dtype in call.new:
            slots[slot] = torch.empty(shape, dtype=dtype, device=device)
        for place, slot, change in call.holes:
            arguments[place] = change(slots[slot]) if change else slots[slot]
        result = call.function(*arguments)
        for slot in call.spent:
            del slots[slot]
    return result


class _Notes:
    """Operands are known by their address. The op's own tensors are known by their storage, as addresses are reused."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.alive, self.given = tensors, {tensor.data_ptr(): slot for slot, tensor in enumerate(tensors)}
        self.made: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.calls: list[_Call] = []

    def add(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.calls.append(call := _Call(function, arguments))
        for place, each in enumerate(arguments):
            if isinstance(each, Tensor):
                slot = self._slot(each, call)
                same = each.dtype == self.dtypes[slot]
                call.holes.append((place, slot, None if same else partial(Tensor.view, dtype=each.dtype)))
                arguments[place] = None
            elif hasattr(each, "block_shape"):
                call.holes.append((place, self.given[each.base.data_ptr()], partial(_described_as, each)))

    def _slot(self, tensor: Tensor, call: _Call) -> int:
        if (slot := self.given.get(tensor.data_ptr())) is not None:
            return slot
        storage = tensor.untyped_storage()
        assert tensor.nbytes == storage.nbytes() and tensor.is_contiguous(), "a plan cannot repeat a slice"
        if storage not in self.made:
            self.made[storage] = len(self.dtypes)
            self.dtypes.append(tensor.dtype)
            call.new.append((self.made[storage], tensor.shape, tensor.dtype))
        return self.made[storage]

    def take(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = listener.set(self.add)
        try:
            return function(*arguments)
        finally:
            listener.reset(token)

    def finish(self, plan: _Plan, later: Later) -> None:
        cut = len(self.calls)
        for each in later:
            self.take(each)
        last_uses = {slot: call for call in self.calls for _, slot, _ in call.holes}
        for slot, call in last_uses.items():
            call.spent.append(slot)
        plan.halves = self.calls[:cut], self.calls[cut:]


def _described_as(descriptor: Any, tensor: Tensor) -> Any:
    return replace(descriptor, base=tensor.view(descriptor.base.dtype))


def planned(op: Callable[..., tuple[Tensor | None, ...]], *operands: Any, later: Later | None = None) -> Any:
    """`op(*operands, later)`, from a plan once such operands have come twice. Without `later`, nothing is left over.

    The op may only make empty tensors and `launch` kernels on whole tensors, now or in the calls that it leaves in
    `later`. Its operands are tensors, weights, hashable constants and tuples of these.
    """
    tensors: list[Tensor] = []
    rest: Later = []
    device = operands[0].device
    plan = _plan(op, device, _kind(operands, tensors))
    if plan.halves:
        slots = dict(enumerate(tensors))
        results = _play(plan.halves[0], slots, device)
        rest.append(partial(_play, plan.halves[1], slots, device))
    # Tensors that share an address, or have none, could not be told apart.
    elif plan.seen and len({0, *(tensor.data_ptr() for tensor in tensors)}) > len(tensors):
        notes = _Notes(tensors)
        results = notes.take(op, *operands, rest)
        notes.add(lambda *each: each, list(results))
        rest = [partial(notes.finish, plan, rest)]
    else:
        plan.seen, results = True, op(*operands, rest)
    if later is None:
        for each in rest:
            each()
    else:
        later += rest
    return results
