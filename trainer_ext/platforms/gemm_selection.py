"""The GEMM selector that a layer gets on a device, and the variable with which a benchmark asks for another."""

import os
from dataclasses import replace

from ..errors import InputError
from ..kernels.gemm.config import LayerShape
from ..kernels.gemm.selector import GemmSelector
from ..kernels.operands import DeviceInfo
from ..log import log_once
from .capabilities import capability_of_name, device_info
from .device import Device, user_tables

OVERRIDE = "TRAINER_EXT_SELECT_AS"


def gemm_selector(shape: LayerShape, info: DeviceInfo, itemsize: int, batch_invariant: bool = False) -> GemmSelector:
    """Return the selector for a layer whose activations have `itemsize`."""
    override = os.environ.get(OVERRIDE)
    if override == "heuristic":
        log_once(f"{OVERRIDE} is set, so no tile table is read.")
        return GemmSelector(shape, info, batch_invariant=batch_invariant)
    if override:
        info = _posing_as(override, info)
        log_once(f"{OVERRIDE} is set, so the GEMMs get the kernels and tiles of {override}.")
    return GemmSelector.load(shape, info, itemsize, user_tables(), batch_invariant)


def _posing_as(name: str, actual: DeviceInfo) -> DeviceInfo:
    """Return the named NVIDIA GPU, held to what the actual one can run."""
    number = capability_of_name(name)
    if number is None:
        raise InputError(f"{OVERRIDE} takes `heuristic` or an NVIDIA GPU's name, such as 'NVIDIA H200', not {name!r}.")
    other = device_info(Device("cuda", name, number))
    shared_memory = min(actual.shared_memory, other.shared_memory)
    return replace(actual, name=name, shared_memory=shared_memory, hopper=actual.hopper and other.hopper)
