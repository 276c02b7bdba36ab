"""The state of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class RNGState:
    """Captures the generators of Python, NumPy, the CPU and one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._cpu = torch.get_rng_state()
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


@contextmanager
def preserved_rng(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were before the block."""
    state = RNGState(device)
    try:
        yield
    finally:
        state.restore()
