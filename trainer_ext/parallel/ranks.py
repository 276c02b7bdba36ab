"""How the ranks of a run agree: on a value, on a failure, and on whether all of them can still save."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import distributed as dist

from ..errors import InputError, RewardError, ServerError
from ..platforms.device import synchronize
from ..redaction import redact_text

# Ranks that fail for one cause do so within seconds. The launcher kills the rest 30 s after the first has exited.
RENDEZVOUS_TIMEOUT_SECONDS = 20.0
RENDEZVOUS_POLL_SECONDS = 0.05

T = TypeVar("T")


class _Failure(NamedTuple):
    """An exception as it is sent to the other ranks. The exception itself might not pickle."""

    error_type: type[Exception]
    message: str


class Ranks:
    """All the ranks of a run. Every method but `rendezvous` is a collective."""

    def __init__(self, world_size: int, device: torch.device) -> None:
        self.world_size = world_size
        self.device = device
        self._rendezvous_prefix = ""

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each value over the ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Wait for every rank at the end of the block, and raise on all of them if it raised on one.

        The block must run no collective that a rank could miss by raising.
        """
        try:
            yield
        except BaseException as error:
            self._first_failure(_describe(error))
            raise
        failure = self._first_failure(None)
        if failure:
            raise failure.error_type(failure.message)

    def _first_failure(self, local: _Failure | None) -> _Failure | None:
        """Return the failure of the lowest rank that has one. If none has, this costs one all-reduce."""
        (any_failed,) = self.all_reduce_max(0 if local is None else 1)
        if any_failed:
            for rank, failure in enumerate(self.all_gather_object(local)):
                if failure:
                    return _Failure(failure.error_type, f"On rank {rank}: {failure.message}")
        return None

    def prepare_rendezvous(self) -> None:
        """Agree on store keys for `rendezvous` that no earlier run has used."""
        self._rendezvous_prefix = f"trainer_ext/{self.all_gather_object(uuid.uuid4().hex)[0]}"

    def rendezvous(self, step: int) -> bool:
        """Return whether every rank stops at `step` too, and so can join in a save.

        The others may be dead, or blocked in some collective, so this goes through the process group's store.
        """
        if self.world_size == 1:
            return True
        # Collectives that this rank has queued must be matched before new ones are.
        synchronize(self.device)
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        key = f"{self._rendezvous_prefix}/{step}"
        deadline = time.monotonic() + RENDEZVOUS_TIMEOUT_SECONDS
        arrived = store.add(key, 1)
        while arrived < self.world_size and time.monotonic() < deadline:
            time.sleep(RENDEZVOUS_POLL_SECONDS)
            arrived = store.add(key, 0)
        return arrived == self.world_size


def _describe(error: BaseException) -> _Failure:
    if isinstance(error, InputError | RewardError | ServerError):
        return _Failure(type(error), str(error))
    return _Failure(RuntimeError, redact_text(repr(error)))
