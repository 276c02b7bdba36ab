"""Which device this is. Nothing is asked of a driver until `detect` is called."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class Device:
    """A detected or described device.

    `platform` is cuda, rocm, xpu or cpu. Sizes are in bytes, and None where a description leaves them unknown.
    `triton` says whether Triton is installed.
    """

    platform: str
    name: str
    capability: tuple[int, int] | None = None
    memory: int | None = None
    shared_memory: int | None = None
    triton: bool = True
    num_sms: int | None = None

    @property
    def capability_text(self) -> str | None:
        return self.capability and "{}.{}".format(*self.capability)

    def __str__(self) -> str:
        kind = f"{self.platform} {self.capability_text}" if self.capability else self.platform
        return f"{self.name} ({kind})"


def default_device() -> torch.device:
    """Return this process's GPU, or else the CPU. A build of torch without CUDA is never asked about CUDA."""
    index = int(os.environ.get("LOCAL_RANK", 0))
    if (torch.version.cuda or torch.version.hip) and torch.cuda.is_available():
        return torch.device("cuda", index % torch.cuda.device_count() if index else torch.cuda.current_device())
    if torch.version.xpu and torch.xpu.is_available():
        return torch.device("xpu", index % torch.xpu.device_count() if index else torch.xpu.current_device())
    return torch.device("cpu")


@cache
def detect(device: torch.device) -> Device:
    """Ask the driver for a device's properties, once."""
    triton = importlib.util.find_spec("triton") is not None
    if device.type == "cuda":
        properties: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Device("rocm", properties.name, memory=properties.total_memory, triton=triton)
        return Device(
            platform="cuda",
            name=properties.name,
            capability=(properties.major, properties.minor),
            memory=properties.total_memory,
            shared_memory=properties.shared_memory_per_block_optin,
            triton=triton,
            num_sms=properties.multi_processor_count,
        )
    if device.type == "xpu":
        properties = torch.xpu.get_device_properties(device)
        return Device("xpu", properties.name, memory=properties.total_memory, triton=triton)
    return Device("cpu", device.type.upper(), memory=psutil.virtual_memory().total, triton=triton)


def synchronize(device: torch.device) -> None:
    """Wait for the work that is queued on a GPU."""
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).synchronize(device)


def is_distributed_launch() -> bool:
    """Return whether a launcher started more than one process."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def single_process_env() -> Iterator[None]:
    """Set the missing variables of a one-process `torchrun` launch, which vLLM needs, and remove them afterward."""
    single_process = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    added = {name: value for name, value in single_process.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def is_deepspeed_launch() -> bool:
    """Return whether `accelerate launch` was asked for DeepSpeed."""
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def launch_fsdp_version() -> int | None:
    """Return the version of FSDP that `accelerate launch` was asked for, if any."""
    asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return int(os.environ.get("FSDP_VERSION", 1)) if asked else None


def disable_fsdp_ram_efficient_loading() -> None:
    """Turn off FSDP's RAM-efficient loading, in which only rank 0 reads some tensors and accelerate broadcasts them."""
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"


def user_tables() -> Path:
    """Return the folder that `trainer-ext tune` writes to, which is searched before the shipped tables."""
    folder = os.environ.get("TRAINER_EXT_TABLES")
    if folder:
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "trainer-ext" / "moe_configs"
