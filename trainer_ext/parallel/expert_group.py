"""Expert parallel's process group, and how tokens are dispatched to their experts and combined."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from ..layers.expert_group import SINGLE_RANK, ExpertGroup, LocalExperts, T
from ..platforms.device import default_device, several_processes
from .collectives import all_gather, reduce_scatter


class ExpertParallelGroup(ExpertGroup):
    """`size` neighboring ranks. `replicas` are the ranks that hold the same experts in the other groups."""

    def __init__(self, size: int, device: torch.device, timeout: timedelta | None = None) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        self.size = size
        self.rank = dist.get_rank() % size
        self.device = device
        self.group, _ = dist.new_subgroups(size, timeout=timeout)
        own_group, _ = dist.new_subgroups(1, timeout=timeout)
        replica_ranks = [list(range(rank, dist.get_world_size(), size)) for rank in range(size)]
        self.replicas, _ = dist.new_subgroups_by_enumeration(replica_ranks, timeout=timeout)
        # transformers' all-to-all wants a tensor-parallel mesh too, which here is this rank alone.
        self.meshes = [DeviceMesh.from_group(each, device.type) for each in (self.group, own_group)]
        self.capturable = "nccl" in dist.get_backend(self.group)

    def all_reduce_max(self, value: int) -> int:
        values = torch.tensor([value], device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return int(values)

    def all_gather_list(self, items: list[T]) -> list[T]:
        lists: list[Any] = [None] * self.size
        dist.all_gather_object(lists, items, self.group)
        return [item for each in lists for item in each]

    def dispatch(
        self, experts: LocalExperts, num_local: int, x: Tensor, expert_ids: Tensor, weights: Tensor, is_decode: bool
    ) -> Tensor:
        if is_decode:
            return self._all_gather_reduce_scatter(experts, num_local, x, expert_ids, weights)
        from transformers.distributed.expert_parallel import AllToAllEP

        all_to_all = AllToAllEP(SimpleNamespace(forward=experts, num_experts=num_local), *self.meshes)
        return all_to_all(x, expert_ids, weights).to(x.dtype)

    def _all_gather_reduce_scatter(
        self, experts: LocalExperts, num_local: int, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        """Run the local experts on every rank's tokens. The shapes are fixed, so a CUDA graph can hold it."""
        tensors = x, expert_ids, weights
        # As bytes, the three travel in one collective.
        as_bytes = [each.contiguous().view(torch.uint8) for each in tensors]
        gathered = all_gather(torch.cat(as_bytes, 1), self.group).flatten(0, 1)
        all_x, all_ids, all_weights = (
            columns.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
            for columns, tensor in zip(gathered.split([each.shape[1] for each in as_bytes], 1), tensors, strict=True)
        )
        local_ids = torch.where(all_ids // num_local == self.rank, all_ids % num_local, num_local)
        return reduce_scatter(experts(all_x, local_ids, all_weights).float(), self.group).to(x.dtype)


@contextmanager
def launch_wide_expert_group() -> Iterator[ExpertGroup]:
    """Make one group of all the processes that the launcher started, for a command that has no trainer."""
    if not several_processes():
        yield SINGLE_RANK
        return
    from accelerate import PartialState

    state = PartialState(cpu=default_device().type == "cpu")
    yield ExpertParallelGroup(state.num_processes, state.device)
    state.destroy_process_group()
