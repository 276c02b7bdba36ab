"""The capability table: what each platform and compute capability runs. Nothing else compares capabilities."""

import re
from dataclasses import dataclass

from ..errors import InputError
from ..kernels.operands import DeviceInfo
from ..log import log_once
from .device import Device
from .formats import FORMATS as FORMATS

KIB = 1024


@dataclass(frozen=True)
class Capability:
    """`shared_memory` is one program's limit, for when the driver is not asked.

    `avoid_deepgemm` is the reason to keep vLLM and transformers on Triton for FP8. `hopper` turns on the streaming
    matmul and overlapping launches, which have run on no other chip.
    """

    chips: str
    shared_memory: int = 48 * KIB
    kernels: bool = True
    native_fp8: bool = False
    bf16: bool = True
    graphs: bool = True
    flash_attention: bool = True
    avoid_deepgemm: str | None = None
    hopper: bool = False


_SLOWER = "Triton was reported 10% faster than DeepGEMM on B200, and DeepGEMM's re-quantized scales change the policy"
_WARM_UP = (
    "without DeepGEMM one reported evaluation fell from 3,050 s to 1,900 s, and its re-quantized scales change"
    " the policy"
)

# Each row stands for itself: families 10, 11 and 12 are different chips, and a newer one inherits nothing.
TABLE: dict[tuple[str, tuple[int, int] | None], Capability] = {
    ("cuda", (8, 0)): Capability("A100, A800", 163 * KIB),
    ("cuda", (8, 6)): Capability("A10, A40, RTX 30", 99 * KIB),
    ("cuda", (8, 9)): Capability("L4, L40S, RTX 40", 99 * KIB, native_fp8=True),
    ("cuda", (9, 0)): Capability(
        "H100, H200, GH200, H800, H20", 227 * KIB, native_fp8=True, avoid_deepgemm=_WARM_UP, hopper=True
    ),
    ("cuda", (10, 0)): Capability("B200, GB200", 227 * KIB, native_fp8=True, avoid_deepgemm=_SLOWER),
    ("cuda", (10, 3)): Capability("B300, GB300", 227 * KIB, native_fp8=True, avoid_deepgemm=_SLOWER),
    ("cuda", (11, 0)): Capability("Jetson Thor", 227 * KIB, native_fp8=True),
    ("cuda", (12, 0)): Capability("RTX 50, RTX PRO 6000", 99 * KIB, native_fp8=True, avoid_deepgemm=_WARM_UP),
    ("cuda", (12, 1)): Capability("GB10", 99 * KIB, native_fp8=True, avoid_deepgemm=_WARM_UP),
    ("rocm", None): Capability("AMD GPUs", 64 * KIB, flash_attention=False),
    ("xpu", None): Capability("Intel GPUs", 64 * KIB, graphs=False, flash_attention=False),
    ("cpu", None): Capability("CPUs", kernels=False, bf16=False, graphs=False, flash_attention=False),
}
PORTABLE = Capability("an unknown GPU", flash_attention=False)
TOO_OLD = Capability("GPUs older than capability 8.0", kernels=False, bf16=False, graphs=False, flash_attention=False)


@dataclass(frozen=True)
class Choice:
    """`backend` is triton or torch."""

    backend: str
    reason: str


def capability(device: Device) -> Capability:
    if row := TABLE.get((device.platform, device.capability)):
        return row
    if device.capability and device.capability < (8, 0):
        return TOO_OLD
    log_once(f"{device} is not in the capability table, so it gets the portable Triton kernels.")
    return PORTABLE


def capability_of_name(name: str) -> tuple[int, int] | None:
    """For a device that is described and not there. "RTX 40" stands for its whole series."""
    for (_, number), row in TABLE.items():
        chips = re.sub(r"RTX \d\d\b", r"\g<0>[5-9]0", row.chips).replace(", ", "|")
        if re.search(rf"\b({chips})\b", name, re.IGNORECASE):
            return number
    return None


def choose_backend(device: Device, weight_format: str) -> Choice:
    row = capability(device)
    decoding = "" if weight_format == "bf16" else ", decoding one expert at a time"
    if not row.kernels:
        return Choice("torch", f"the kernels do not run on {row.chips}, so their PyTorch twin does{decoding}")
    if not device.triton:
        return Choice("torch", f"Triton is not installed, so the kernels' PyTorch twin runs{decoding}")
    if weight_format == "bf16":
        how = "fused kernels with LoRA inside"
    elif weight_format != "fp8":
        how = "4-bit codes are decoded inside the kernel, which needs no FP4 hardware"
    elif row.native_fp8:
        how = "the chip has the E4M3 type, and weights and scales are read as stored"
    else:
        how = "E4M3 bytes are decoded inside the kernel, which needs no FP8 hardware"
    return Choice("triton", how + (" (the portable path, for an unknown GPU)" if row is PORTABLE else ""))


def require_fp8_hardware(device: Device, setting: str, instead: str) -> None:
    """Refuse a setting whose kernel rounds to FP8 on a chip that cannot. The twin emulates that anywhere."""
    if choose_backend(device, "fp8").backend == "triton" and not capability(device).native_fp8:
        raise InputError(f"{setting} needs the E4M3 type, which {device} is not known to have. Use {instead}.")


def device_info(device: Device) -> DeviceInfo:
    row = capability(device)
    shared_memory, processors = device.shared_memory or row.shared_memory, device.processors or DeviceInfo.num_sms
    return DeviceInfo(device.name, shared_memory, row.native_fp8, row.hopper, processors)
