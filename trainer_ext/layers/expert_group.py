"""The ranks that shard a model's experts, as the layers and the engine see them.

Under expert parallel every forward is a collective call: each rank must run as many as the others, of the same kind.
"""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

# From inputs, expert ids and routing weights to the weighted sum. Ids past the last expert are skipped.
LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
T = TypeVar("T")


class ExpertGroup:
    """A group of one rank, which holds every expert. `parallel.expert_group` has the subclass for several."""

    size = 1
    rank = 0
    capturable = True  # Whether a CUDA graph can hold its communication.

    def local_experts(self, num_experts: int) -> slice:
        """Return this rank's part of `num_experts`."""
        return slice(self.rank * num_experts // self.size, (self.rank + 1) * num_experts // self.size)

    def all_reduce_max(self, value: int) -> int:
        return value

    def any(self, value: object) -> bool:
        """Return whether `value` is true on any rank."""
        return bool(self.all_reduce_max(int(bool(value))))

    def all_gather_list(self, items: list[T]) -> list[T]:
        """Return every rank's items, in the order of the ranks."""
        return items

    def dispatch(
        self, experts: LocalExperts, num_local: int, x: Tensor, expert_ids: Tensor, weights: Tensor, is_decode: bool
    ) -> Tensor:
        """Send the tokens to their experts, and combine the results. `experts` runs this rank's `num_local`."""
        return experts(x, expert_ids, weights)


SINGLE_RANK = ExpertGroup()
