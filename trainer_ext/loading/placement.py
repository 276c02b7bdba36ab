"""Place a model whose weights we read ourselves on its devices. transformers does not see those weights' sizes."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

from ..errors import InputError
from ..kernels.gemm.config import WEIGHT_BYTES
from ..layers.parameter_ref import ParameterRef

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def plan_device_map(
    meta_model: PreTrainedModel, formats: dict[str, str], strategy: str, max_memory: dict[Any, Any] | None
) -> dict[str, Any]:
    """Return the device map of one of `STRATEGIES`. `formats` gives each quantized weight's format, by name."""
    model = copy.deepcopy(meta_model)
    for name, format in formats.items():
        ref = ParameterRef.of(model, name)
        placeholder = torch.empty(int(ref.shape.numel() * WEIGHT_BYTES[format]), dtype=torch.uint8, device="meta")
        setattr(ref.module, ref.attribute, nn.Parameter(placeholder, requires_grad=False))
    no_split = model._no_split_modules
    if strategy != "sequential":
        max_memory = get_balanced_memory(model, max_memory, no_split, low_zero=strategy == "balanced_low_0")
    return dict(infer_auto_device_map(model, max_memory, no_split))


def refuse_offload(device_map: dict[str, Any], names: Iterable[str]) -> None:
    """Refuse a device map that offloads any of these weights: accelerate would not bring them to the GPU."""
    places = {str(place) for place in device_map.values()}
    offloaded = {"disk"} if places <= {"cpu", "disk"} else {"cpu", "disk"}
    prefixes = {f"{path}." if path else "": place for path, place in device_map.items() if str(place) in offloaded}
    for name in names:
        for prefix, place in prefixes.items():
            if f"{name}.".startswith(prefix):
                raise InputError(
                    f"`device_map` offloads {name} to {place}, and weights that are quantized, or dequantized on"
                    " load, cannot be offloaded. Use more GPUs, a higher `max_memory` or a smaller `weight_format`."
                )
