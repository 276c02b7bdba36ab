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
    """`platform` is cuda, rocm, xpu or cpu. Sizes are in bytes, and None where a description leaves them unknown."""

    platform: str
    name: str
    capability: tuple[int, int] | None = None
    memory: int | None = None
    shared_memory: int | None = None
    triton: bool = True
    processors: int | None = None

    @property
    def capability_text(self) -> str | None:
        return self.capability and "{}.{}".format(*self.capability)

    def __str__(self) -> str:
        return f"{self.name} ({self.platform}{f' {self.capability_text}' if self.capability else ''})"


def default_device() -> torch.device:
    """This process's GPU, or else the CPU. A build of torch without CUDA is never asked about CUDA."""
    index = int(os.environ.get("LOCAL_RANK", 0))
    if (torch.version.cuda or torch.version.hip) and torch.cuda.is_available():
        return torch.device("cuda", index % torch.cuda.device_count() if index else torch.cuda.current_device())
    if torch.version.xpu and torch.xpu.is_available():
        return torch.device("xpu", index % torch.xpu.device_count() if index else torch.xpu.current_device())
    return torch.device("cpu")


@cache
def detect(device: torch.device) -> Device:
    triton = importlib.util.find_spec("triton") is not None
    if device.type == "cuda":
        found: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Device("rocm", found.name, None, found.total_memory, None, triton)
        shared, count = found.shared_memory_per_block_optin, found.multi_processor_count
        return Device("cuda", found.name, (found.major, found.minor), found.total_memory, shared, triton, count)
    if device.type == "xpu":
        found = torch.xpu.get_device_properties(device)
        return Device("xpu", found.name, None, found.total_memory, None, triton)
    return Device("cpu", device.type.upper(), None, psutil.virtual_memory().total, None, triton)


def synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        torch.get_device_module(device).synchronize(device)


def several_processes() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def launcher_variables() -> Iterator[None]:
    """Within this, a process that no launcher started looks like the only one of a launch, as vLLM needs."""
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    added = {name: value for name, value in alone.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def deepspeed_launch() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def fsdp_launch() -> int | None:
    """The version of FSDP that `accelerate launch` was asked for, if any."""
    asked = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return int(os.environ.get("FSDP_VERSION", 1)) if asked else None


def read_weights_in_every_process() -> None:
    """Under FSDP, transformers would leave some tensors empty in all but the first, for accelerate to send later."""
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"


def user_tables() -> Path:
    """Where `trainer-ext tune` writes, and where the lookup looks first."""
    if folder := os.environ.get("TRAINER_EXT_TABLES"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "trainer-ext" / "moe_configs"
