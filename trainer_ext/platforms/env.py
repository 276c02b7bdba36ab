"""Safe defaults for vLLM and transformers, set through their environment variables."""

import logging
import os
from typing import NamedTuple

from ..errors import InputError
from ..log import log_once
from .capabilities import capability
from .device import Device, default_device, detect
from .formats import FORMATS

NO_DEEPGEMM = {"VLLM_USE_DEEP_GEMM": "0", "TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR": "1"}


class EnvDefault(NamedTuple):
    value: str
    reason: str


def safe_defaults(device: Device, weight_format: str) -> dict[str, EnvDefault]:
    """Return the value that each variable with a safe default would have, and why. The user's own value wins."""
    reason = capability(device).avoid_deepgemm
    if weight_format != "fp8" or reason is None:
        return {}
    defaults = {name: EnvDefault(value, reason) for name, value in NO_DEEPGEMM.items()}
    if os.environ.get("VLLM_MOE_USE_DEEP_GEMM", "0") != "0":
        # Our 0 would override the user's request for DeepGEMM in vLLM's experts.
        del defaults["VLLM_USE_DEEP_GEMM"]
    for name, value in NO_DEEPGEMM.items():
        if os.environ.get(name, value) != value:
            defaults[name] = EnvDefault(os.environ[name], "set by you")
    return defaults


def apply_safe_defaults(weight_format: str = "fp8") -> dict[str, str]:
    """Set this device's safe defaults for a model in `weight_format`, and return the values now in force.

    Call it before building a vLLM engine or loading an FP8 model in transformers: both read their settings
    once. A variable that is already set keeps its value. The trainers call it with their model's format.
    """
    if weight_format not in FORMATS:
        raise InputError(f"weight_format must be one of {', '.join(FORMATS)}, not {weight_format!r}.")
    defaults = safe_defaults(detect(default_device()), weight_format)
    for name, (value, reason) in defaults.items():
        if name not in os.environ:
            os.environ[name] = value
            log_once(f"Set {name}={value}: {reason}.", logging.INFO)
    return {name: default.value for name, default in defaults.items()}
