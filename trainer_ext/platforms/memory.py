"""How much memory a device has free, and how much this process has used."""

import os
from typing import Protocol
from weakref import WeakSet

import psutil
import torch

GPU_TYPES = ("cuda", "xpu")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class GraphPool(Protocol):
    """The private memory of some CUDA graphs."""

    device: torch.device
    reserved_bytes: int


graph_pools: WeakSet[GraphPool] = WeakSet()


def reserved_by_graphs(device: torch.device) -> int:
    """Return the bytes that torch counts as reserved and not as allocated, though no tensor can have them."""
    return sum(pool.reserved_bytes for pool in graph_pools if device.index in (None, pool.device.index))


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still allocate, in pieces of some size, under any allocator cap."""
    if device.type not in GPU_TYPES:
        return psutil.virtual_memory().available
    api = torch.get_device_module(device)
    free, total = api.mem_get_info(device)
    cap = total * api.get_per_process_memory_fraction(device)
    return int(min(free + api.memory_reserved(device), cap)) - api.memory_allocated(device) - reserved_by_graphs(device)


def has_own_memory(device: torch.device) -> bool:
    """Return whether this is a GPU that does not share the host's memory, as a GB10 or a Jetson does."""
    if device.type not in GPU_TYPES:
        return False
    return not getattr(torch.get_device_module(device).get_device_properties(device), "is_integrated", False)


def fragmented_memory(device: torch.device) -> int:
    """Return the part of `free_memory` that lies between live tensors. No larger tensor or CUDA graph can use it."""
    if device.type not in GPU_TYPES:
        return 0
    return torch.get_device_module(device).memory_stats(device).get("inactive_split_bytes.all.current", 0)


def release_cached_memory(device: torch.device) -> None:
    """Give the allocator's unused segments back to the driver."""
    if device.type in GPU_TYPES:
        torch.get_device_module(device).empty_cache()


def may_configure_allocator(device: torch.device) -> bool:
    """Return whether this GPU's allocator has none of the user's options, which a setting of ours would reset."""
    return device.type == "cuda" and not any(map(os.environ.get, ALLOCATOR_VARIABLES))


def set_expandable_segments(enabled: bool) -> None:
    """Have the allocator map memory by the page from now on, so that a small tensor holds no large segment."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{enabled}")


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that torch has held on a GPU, or that this process has held on the CPU."""
    if device.type in GPU_TYPES:
        return torch.get_device_module(device).max_memory_allocated(device) + reserved_by_graphs(device)
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
