"""How the processes of a run agree: on a value, on a failure, and on whether all of them can still save."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed as dist

from ..errors import InputError, RewardError, ServerError
from ..platforms.device import synchronize
from ..redaction import redact_text

# Processes that fail for one cause do so within seconds. The launcher kills the rest 30 s after the first has ended.
MAX_MEETING_SECONDS = 20.0


class Ranks:
    """All the processes of a run. Every method but `meet` is a collective call."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.device = device
        self._meeting = ""

    def gather(self, value: Any) -> list[Any]:
        """Return every process's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def max(self, *values: int) -> list[int]:
        """Return the maximum of each value over the processes."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Wait for every process at the end of the block, and raise in all of them if it raised in one.

        The block must make no collective call that a process could miss by raising.
        """
        try:
            yield
        except BaseException as error:
            self.max(1)
            if isinstance(error, InputError | RewardError | ServerError):
                self.gather((type(error), str(error)))
            else:
                self.gather((RuntimeError, redact_text(repr(error))))
            raise
        if self.max(0) == [1]:
            failures = self.gather(None)
            rank, (kind, message) = next((rank, failure) for rank, failure in enumerate(failures) if failure)
            raise kind(f"In process {rank}: {message}")

    def arrange_meeting(self) -> None:
        """Choose a key for `meet` that no earlier run has used."""
        self._meeting = f"trainer_ext/{self.gather(uuid.uuid4().hex)[0]}"

    def meet(self, step: int) -> bool:
        """Return whether every process stops at `step` too, and so can take part in a save.

        The others may be dead, or waiting in some collective call, so this goes through the process group's store.
        """
        if self.size == 1:
            return True
        # Collectives that this process has queued must be matched before new ones are.
        synchronize(self.device)
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        key = f"{self._meeting}/{step}"
        deadline = time.monotonic() + MAX_MEETING_SECONDS
        arrived = store.add(key, 1)
        while arrived < self.size and time.monotonic() < deadline:
            time.sleep(0.05)
            arrived = store.add(key, 0)
        return arrived == self.size
