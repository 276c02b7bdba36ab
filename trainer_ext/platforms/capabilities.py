"""The capability table: what each platform and compute capability runs. Nothing else compares capabilities."""

import re
from dataclasses import dataclass

from ..errors import InputError
from ..kernels.operands import DeviceInfo
from ..log import log_once
from .device import Device

KIB = 1024


@dataclass(frozen=True)
class Capability:
    """What the devices of one platform and compute capability can run.

    Attributes:
        devices: The products of this kind.
        shared_memory: One thread block's limit in bytes, for when the driver is not asked.
        kernels: The Triton kernels run.
        native_fp8: It has the E4M3 type.
        bf16: It computes in bf16 natively.
        graphs: It has CUDA graphs.
        flash_attention: PyTorch's FlashAttention kernels run.
        avoid_deepgemm: The reason to keep vLLM and transformers on Triton for FP8, if there is one.
        hopper: It gets the persistent, warp-specialized GEMM and programmatic dependent launch (PDL), which have been
            run on no other GPU.
    """

    devices: str
    shared_memory: int = 48 * KIB
    kernels: bool = True
    native_fp8: bool = False
    bf16: bool = True
    graphs: bool = True
    flash_attention: bool = True
    avoid_deepgemm: str | None = None
    hopper: bool = False


_DEEPGEMM_IS_SLOWER = (
    "Triton was reported 10% faster than DeepGEMM on B200, and DeepGEMM's re-quantized scales change the policy"
)
_DEEPGEMM_WARMUP = (
    "without DeepGEMM one reported evaluation fell from 3,050 s to 1,900 s, and its re-quantized scales change"
    " the policy"
)

# Each row stands for itself: families 10, 11 and 12 are different architectures, and a newer one inherits nothing.
TABLE: dict[tuple[str, tuple[int, int] | None], Capability] = {
    ("cuda", (8, 0)): Capability("A100, A800", 163 * KIB),
    ("cuda", (8, 6)): Capability("A10, A40, RTX 30", 99 * KIB),
    ("cuda", (8, 9)): Capability("L4, L40S, RTX 40", 99 * KIB, native_fp8=True),
    ("cuda", (9, 0)): Capability(
        "H100, H200, GH200, H800, H20", 227 * KIB, native_fp8=True, avoid_deepgemm=_DEEPGEMM_WARMUP, hopper=True
    ),
    ("cuda", (10, 0)): Capability("B200, GB200", 227 * KIB, native_fp8=True, avoid_deepgemm=_DEEPGEMM_IS_SLOWER),
    ("cuda", (10, 3)): Capability("B300, GB300", 227 * KIB, native_fp8=True, avoid_deepgemm=_DEEPGEMM_IS_SLOWER),
    ("cuda", (11, 0)): Capability("Jetson Thor", 227 * KIB, native_fp8=True),
    ("cuda", (12, 0)): Capability("RTX 50, RTX PRO 6000", 99 * KIB, native_fp8=True, avoid_deepgemm=_DEEPGEMM_WARMUP),
    ("cuda", (12, 1)): Capability("GB10", 99 * KIB, native_fp8=True, avoid_deepgemm=_DEEPGEMM_WARMUP),
    ("rocm", None): Capability("AMD GPUs", 64 * KIB, flash_attention=False),
    ("xpu", None): Capability("Intel GPUs", 64 * KIB, graphs=False, flash_attention=False),
    ("cpu", None): Capability("CPUs", kernels=False, bf16=False, graphs=False, flash_attention=False),
}
PORTABLE = Capability("an unknown GPU", flash_attention=False)
TOO_OLD = Capability("GPUs older than capability 8.0", kernels=False, bf16=False, graphs=False, flash_attention=False)


@dataclass(frozen=True)
class BackendChoice:
    """The backend that a device gets for a weight format, triton or torch, and why."""

    backend: str
    reason: str


def capability(device: Device) -> Capability:
    """Return the device's row of the table."""
    row = TABLE.get((device.platform, device.capability))
    if row:
        return row
    if device.capability and device.capability < (8, 0):
        return TOO_OLD
    log_once(f"{device} is not in the capability table, so it gets the portable Triton kernels.")
    return PORTABLE


def capability_of_name(name: str) -> tuple[int, int] | None:
    """Return the compute capability of a product name, if the table has it. "RTX 40" there means the 4050 to 4090."""
    for (_, number), row in TABLE.items():
        devices = re.sub(r"RTX \d\d\b", r"\g<0>[5-9]0", row.devices).replace(", ", "|")
        if re.search(rf"\b({devices})\b", name, re.IGNORECASE):
            return number
    return None


def choose_backend(device: Device, weight_format: str) -> BackendChoice:
    """Choose between the Triton kernels and their PyTorch reference."""
    row = capability(device)
    suffix = "" if weight_format == "bf16" else ", dequantizing one expert at a time"
    if not row.kernels:
        return BackendChoice(
            "torch", f"the kernels do not run on {row.devices}, so their PyTorch reference does{suffix}"
        )
    if not device.triton:
        return BackendChoice("torch", f"Triton is not installed, so the kernels' PyTorch reference runs{suffix}")
    if weight_format == "bf16":
        reason = "fused kernels with LoRA inside"
    elif weight_format != "fp8":
        reason = "4-bit weights are dequantized inside the kernel, which needs no FP4 hardware"
    elif row.native_fp8:
        reason = "the GPU has the E4M3 type, and weights and scales are read as stored"
    else:
        reason = "FP8 weights are dequantized inside the kernel, which needs no FP8 hardware"
    if row is PORTABLE:
        reason += " (the portable path, for an unknown GPU)"
    return BackendChoice("triton", reason)


def require_fp8_hardware(device: Device, setting: str, instead: str) -> None:
    """Refuse a setting whose kernel quantizes to FP8, on a GPU without it. The PyTorch reference runs anywhere."""
    if choose_backend(device, "fp8").backend == "triton" and not capability(device).native_fp8:
        raise InputError(f"{setting} needs the E4M3 type, which {device} is not known to have. Use {instead}.")


def device_info(device: Device) -> DeviceInfo:
    """Return what the kernels need to know of a device. The table fills in what the driver has not said."""
    row = capability(device)
    shared_memory = device.shared_memory or row.shared_memory
    num_sms = device.num_sms or DeviceInfo.num_sms
    return DeviceInfo(device.name, shared_memory, row.native_fp8, row.hopper, num_sms)
