"""Expert parallelism: the processes that divide a model's experts, and how tokens reach them.

Every forward is then a collective call. Each process must run as many as its peers, of the same kind.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..backends.device import default_device, several_processes

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Peers:
    """A process that holds every expert, and so has nobody to agree with."""

    size, rank, capturable = 1, 0, True
    _equal_rows = False

    def own(self, count: int) -> slice:
        """This process's experts, of `count` in all."""
        return slice(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def largest(self, value: int) -> int:
        return value

    def any(self, value: object) -> bool:
        return bool(self.largest(int(bool(value))))

    def pooled(self, items: list[Any]) -> list[Any]:
        """Every process's items, in the order of their ranks."""
        return items

    @contextmanager
    def equal_rows(self) -> Iterator[None]:
        """Within this, every process promises forwards of the same size, with no gradients."""
        self._equal_rows = True
        try:
            yield
        finally:
            self._equal_rows = False

    def exchange(self, experts: Experts, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The whole layer's output. `experts` runs the `count` experts that are here, and skips ids past them."""
        return experts(x, ids, weights)


ALONE = Peers()


class Group(Peers):
    """`size` processes with neighbouring ranks. Those at the same place in the other groups are `replicas`."""

    def __init__(self, size: int, device: torch.device, timeout: timedelta | None = None) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        self.size, self.rank, self.device = size, dist.get_rank() % size, device
        self.group, alone = (dist.new_subgroups(each, timeout=timeout)[0] for each in (size, 1))
        places = [list(range(place, dist.get_world_size(), size)) for place in range(size)]
        self.replicas = dist.new_subgroups_by_enumeration(places, timeout=timeout)[0]
        self.meshes = [DeviceMesh.from_group(each, device.type) for each in (self.group, alone)]
        self.capturable = "nccl" in dist.get_backend(self.group)

    def largest(self, value: int) -> int:
        values = torch.tensor([value], device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return int(values)

    def pooled(self, items: list[Any]) -> list[Any]:
        lists: list[Any] = [None] * self.size
        dist.all_gather_object(lists, items, self.group)
        return [item for each in lists for item in each]

    def exchange(self, experts: Experts, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._equal_rows:
            return self._gather_and_scatter(experts, count, x, ids, weights)
        from transformers.distributed.expert_parallel import AllToAllEP

        all_to_all = AllToAllEP(SimpleNamespace(forward=experts, num_experts=count), *self.meshes)
        return all_to_all(x, ids, weights).to(x.dtype)

    def _gather_and_scatter(self, experts: Experts, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """No shape depends on the routing, so a CUDA graph can hold this. The all-to-all asks the host every layer."""
        parts = x, ids, weights
        as_bytes = [part.contiguous().view(torch.uint8) for part in parts]
        widths = [each.shape[1] for each in as_bytes]
        columns = stacked(torch.cat(as_bytes, 1), self.group).flatten(0, 1).split(widths, 1)
        rows, ids, weights = (
            column.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for column, part in zip(columns, parts, strict=True)
        )
        sums = experts(rows, torch.where(ids // count == self.rank, ids % count, count), weights).float()
        own = sums.new_empty(x.shape)
        _collective("reduce_scatter_single", "reduce_scatter_tensor")(own, sums, group=self.group)
        return own.to(x.dtype)


@contextmanager
def whole_launch() -> Iterator[Peers]:
    """All the processes that the launcher started, for a command that has no trainer."""
    if not several_processes():
        yield ALONE
        return
    from accelerate import PartialState

    state = PartialState(cpu=default_device().type == "cpu")
    yield Group(state.num_processes, state.device)
    state.destroy_process_group()


def stacked(tensor: Tensor, group: Any) -> Tensor:
    """Every process's tensor, as [size, ...]."""
    whole = tensor.new_empty(group.size() * tensor.numel())
    _collective("all_gather_single", "all_gather_into_tensor")(whole, tensor.contiguous().view(-1), group)
    return whole.view(group.size(), *tensor.shape)


def _collective(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)
