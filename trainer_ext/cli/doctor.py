"""`trainer-ext doctor`"""

import json
import re
from argparse import Namespace
from typing import Any

from ..errors import InputError
from ..kernels.gemm.config import LayerShape
from ..kernels.gemm.tables import find_table
from ..platforms.capabilities import FORMATS, capability_of_name, choose_backend
from ..platforms.device import Device, default_device, detect, user_tables
from ..platforms.env import safe_defaults
from ..platforms.versions import versions

GIB = 2**30


def run(options: Namespace) -> None:
    report = _report(options)
    print(json.dumps(report, indent=1) if options.json else _for_people(report))


def _device(options: Namespace) -> Device:
    memory, name = options.memory and options.memory * GIB, options.device or ""
    if not (options.platform or name or options.capability):
        found = detect(default_device())
        return Device(**{**vars(found), "memory": memory or found.memory})
    makers = {"AMD": "rocm", "Intel": "xpu", "CPU": "cpu"}
    platform = options.platform or next((p for maker, p in makers.items() if maker.lower() in name.lower()), "cuda")
    if platform != "cuda":
        return Device(platform, name or platform.upper(), None, memory)
    if not options.capability:
        if known := capability_of_name(name):
            return Device(platform, name, known, memory)
        raise InputError(
            f"The compute capability of {name or 'that device'} is not known. Give --capability, as in 9.0."
        )
    if not (parts := re.fullmatch(r"(\d{1,3})\.(\d)", options.capability)):
        raise InputError(f"--capability is a major and a minor number, as in 9.0, not {options.capability!r}.")
    return Device(platform, name or "unnamed GPU", (int(parts[1]), int(parts[2])), memory)


def _report(options: Namespace) -> dict[str, Any]:
    device, format, estimate = _device(options), options.weight_format, None
    if options.model:
        from ..loading.source import read_source
        from ..tuning.shapes import layers_of
        from .memory_estimate import estimate_memory, weight_formats

        source = read_source(options.model)
        model = source.meta_model()
        format = source.format(format)
        formats = weight_formats(source, model, format)
        shapes = [layer.shape for layer in layers_of(model, formats, options.ranks)]
        estimate = estimate_memory(
            model, formats, options.lora_rank, options.completions, options.tokens, options.ranks
        )
    else:
        # Qwen3-30B-A3B's experts and query projection.
        shapes = [LayerShape(*sizes, format.replace("auto", "bf16")) for sizes in ((128, 768, 0), (0, 4096, 2048))]
    tables: dict[str, Any] = {}
    for shape in shapes:
        match = find_table(shape, device.name, user_tables())
        name = "experts" if shape.num_experts else f"dense N={shape.n},K={shape.k}"
        tables.setdefault(name, {"file": match.path and match.path.name, "match": match.kind})
    # With no model named, the rules for FP8 models are the ones to show.
    rules = safe_defaults(device, format.replace("auto", "fp8"))
    report = {
        "platform": device.platform,
        "device": device.name,
        "capability": device.capability_text,
        "memory_gib": device.memory and round(device.memory / GIB, 1),
        "versions": versions(),
        "formats": {each: vars(choose_backend(device, each)) for each in FORMATS},
        "env": {name: value for name, (value, _) in rules.items()},
        "env_reasons": {name: reason for name, (_, reason) in rules.items()},
        "tables": tables,
        "user_tables": str(user_tables()),
    }
    if estimate:
        total = sum(estimate.values())
        sizes = {f"{name}_gib": round(size / GIB, 2) for name, size in {**estimate, "total": total}.items()}
        fits = device.memory and total <= device.memory
        report["model"] = {
            "name": options.model,
            "weight_format": format,
            "ranks": options.ranks,
            **sizes,
            "fits": fits,
        }
    return report


def _for_people(report: dict[str, Any]) -> str:
    facts = [report["platform"], report["capability"], report["memory_gib"] and f"{report['memory_gib']} GiB"]
    lines = [f"Device: {report['device']} ({', '.join(filter(None, facts))})"]
    lines += ["Versions: " + ", ".join(f"{name} {v or 'not installed'}" for name, v in report["versions"].items())]
    lines += ["Backends:", *(f"  {f:6} {each['backend']}: {each['reason']}" for f, each in report["formats"].items())]
    lines += [f"Tile tables (`trainer-ext tune` writes to {report['user_tables']}):"]
    lines += [f"  {name}: {each['match']} {each['file'] or ''}".rstrip() for name, each in report["tables"].items()]
    lines += ["Defaults for FP8 models:" + " none apply" * (not report["env"])]
    lines += [f"  {name}={value}: {report['env_reasons'][name]}" for name, value in report["env"].items()]
    if model := report.get("model"):
        each_rank = f", on each of {model['ranks']} ranks" * (model["ranks"] > 1)
        lines += [f"Estimated memory for {model['name']} in {model['weight_format']}{each_rank}:"]
        lines += [f"  {key[:-4].replace('_', ' '):11}{size:8.2f} GiB" for key, size in model.items() if "_gib" in key]
        advice = "Try --weight-format fp8 or nvfp4, more --ranks, a lower --lora-rank, or fewer --completions."
        verdicts = {
            True: "It fits.",
            False: f"It does not fit. {advice}",
            None: "Give --memory to see whether it fits.",
        }
        lines.append(verdicts[model["fits"]])
    return "\n".join(lines)
