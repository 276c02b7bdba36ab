"""Collectives under whichever name the installed torch has for them."""

from torch import Tensor
from torch import distributed as dist


def all_gather(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Return every rank's tensor, as [ranks, ...]."""
    size = dist.get_world_size(group)
    gathered = tensor.new_empty(size * tensor.numel())
    function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    function(gathered, tensor.contiguous().view(-1), group)
    return gathered.view(size, *tensor.shape)


def reduce_scatter(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sum `tensor` over the ranks, and return this rank's equal shard of it along dimension 0."""
    shard = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    function(shard, tensor, group=group)
    return shard
