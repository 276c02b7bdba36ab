"""`trainer-ext doctor`: describe a device, and what a model would get on it."""

import json
import re
from argparse import Namespace
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..kernels.gemm.config import LayerShape
from ..kernels.operands import Activation
from ..platforms.capabilities import capability_of_name, choose_backend
from ..platforms.device import Device, default_device, detect, user_tables
from ..platforms.env import safe_defaults
from ..platforms.formats import FORMATS
from ..platforms.versions import versions
from ..tuning.layer import Layer
from .doctor_gemms import describe_layers, layer_lines
from .doctor_settings import DoctorSettings

GIB = 2**30
# The platform of a device whose name has one of these words. Any other is taken for NVIDIA's.
PLATFORM_BY_WORD = {"amd": "rocm", "intel": "xpu", "cpu": "cpu"}


def run(options: Namespace) -> None:
    """Print the report, as text or as JSON."""
    report = _report(options)
    print(json.dumps(report, indent=1) if options.json else _as_text(report))


def _device(options: Namespace) -> Device:
    """Return the device that the flags describe, or else this machine's."""
    memory = options.memory * GIB if options.memory else None
    name = options.device or ""
    if not (options.platform or name or options.capability):
        detected = detect(default_device())
        return replace(detected, memory=memory or detected.memory)
    by_name = (platform for word, platform in PLATFORM_BY_WORD.items() if word in name.lower())
    platform = options.platform or next(by_name, "cuda")
    if platform != "cuda":
        return Device(platform, name or platform.upper(), None, memory)
    if not options.capability:
        known = capability_of_name(name)
        if known is None:
            raise InputError(
                f"The compute capability of {name or 'that device'} is not known. Give --capability, as in 9.0."
            )
        return Device(platform, name, known, memory)
    version = re.fullmatch(r"(?P<major>\d{1,3})\.(?P<minor>\d)", options.capability)
    if version is None:
        raise InputError(f"--capability is a major and a minor number, as in 9.0, not {options.capability!r}.")
    return Device(platform, name or "unnamed GPU", (int(version["major"]), int(version["minor"])), memory)


def _report(options: Namespace) -> dict[str, Any]:
    """Return the report as `--json` prints it."""
    device = _device(options)
    settings = DoctorSettings.of(options)
    if settings.model:
        model, layers = _describe_model(settings.model, settings, device)
        format = model["weight_format"]
    else:
        model = None
        format = settings.weight_format
        layers = _example_layers(format.replace("auto", "bf16"))
    rank = settings.workload.lora_rank
    # With no model named, the defaults for FP8 models are the ones to show.
    defaults = safe_defaults(device, format.replace("auto", "fp8"))
    report = {
        "platform": device.platform,
        "device": device.name,
        "capability": device.capability_text,
        "memory_gib": device.memory and round(device.memory / GIB, 1),
        "versions": versions(),
        "formats": {name: vars(choose_backend(device, name)) for name in FORMATS},
        "env": {name: default.value for name, default in defaults.items()},
        "env_reasons": {name: default.reason for name, default in defaults.items()},
        "tables": describe_layers(layers, device, rank, settings.workload.lora_expert_rank or rank),
        "user_tables": str(user_tables()),
    }
    if model:
        report["model"] = model
    return report


def _example_layers(format: str) -> list[Layer]:
    """Return the experts and the query projection of the benchmark's model, for which tables are shipped."""
    return [Layer(LayerShape(128, 768, 0, format), 2048, 8, Activation()), Layer(LayerShape(0, 4096, 2048, format))]


def _describe_model(name: str, settings: DoctorSettings, device: Device) -> tuple[dict[str, Any], list[Layer]]:
    """Return the report's entry for `--model`, and its layers. Only the config is read."""
    # These import transformers and PEFT, which take seconds.
    from ..loading.source import read_source
    from ..memory.estimate import weight_formats
    from ..models.batch_invariance import device_obstacle, model_obstacle
    from ..models.patch import apply_fast_paths
    from ..tuning.shapes import layers_of
    from .doctor_memory import describe_memory

    workload = settings.workload
    source = read_source(name)
    model = source.meta_model()
    format = source.format(settings.weight_format)
    formats = weight_formats(source, model, format)
    layers = layers_of(model, formats, workload.ranks, source.scheme)
    fast_paths = apply_fast_paths(model)
    not_invariant = device_obstacle(device) or model_obstacle(model)
    entry = {
        "name": name,
        "weight_format": format,
        **describe_memory(model, formats, workload, device),
        "fast_paths": {path: {"enabled": reason is None, "reason": reason} for path, reason in fast_paths.items()},
        "batch_invariant": {"supported": not_invariant is None, "reason": not_invariant},
    }
    return entry, layers


def _as_text(report: dict[str, Any]) -> str:
    facts = [report["platform"], report["capability"], report["memory_gib"] and f"{report['memory_gib']} GiB"]
    installed = [f"{name} {version or 'not installed'}" for name, version in report["versions"].items()]
    lines = [f"Device: {report['device']} ({', '.join(filter(None, facts))})", f"Versions: {', '.join(installed)}"]
    lines.append("Backends:")
    lines += [f"  {format:6} {choice['backend']}: {choice['reason']}" for format, choice in report["formats"].items()]
    lines.append(f"GEMM kernels and tile tables (`trainer-ext tune` writes to {report['user_tables']}):")
    lines += [line for name, entry in report["tables"].items() for line in layer_lines(name, entry)]
    lines.append("Defaults for FP8 models:" if report["env"] else "Defaults for FP8 models: none apply")
    lines += [f"  {name}={value}: {report['env_reasons'][name]}" for name, value in report["env"].items()]
    if "model" in report:
        lines += _model_lines(report["model"])
    return "\n".join(lines)


def _model_lines(model: dict[str, Any]) -> list[str]:
    from ..models.fast_paths import describe_fast_paths
    from .doctor_memory import memory_lines

    reasons = {path: status["reason"] for path, status in model["fast_paths"].items()}
    not_invariant = model["batch_invariant"]["reason"]
    return [
        f"Fast paths of {model['name']}: {describe_fast_paths(reasons)}",
        f"batch_invariant: not supported, because {not_invariant}." if not_invariant else "batch_invariant: supported.",
        *memory_lines(model),
    ]
