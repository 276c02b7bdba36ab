"""Write `run.json`: the versions, the device, the backend and the arguments of a run."""

import json
from pathlib import Path

from peft import PeftModel
from transformers import PreTrainedModel, TrainingArguments

from ..layers.quantized_tensor import format_of
from ..platforms.capabilities import choose_backend
from ..platforms.device import detect
from ..platforms.env import safe_defaults
from ..platforms.versions import versions
from .redacted_arguments import redacted_arguments


def write_run_info(args: TrainingArguments, model: PreTrainedModel | PeftModel) -> None:
    device = detect(args.device)
    format = format_of(model)
    info = {
        "versions": versions(),
        "device": {"platform": device.platform, "name": device.name, "capability": device.capability_text},
        "processes": args.world_size,
        "model": model.config.name_or_path,
        "weight_format": format,
        "backend": vars(choose_backend(device, format)),
        "env": {name: value for name, (value, _) in safe_defaults(device, format).items()},
        "arguments": redacted_arguments(args).to_dict(),
    }
    Path(args.output_dir).mkdir(parents=True, exist_ok=True)
    Path(args.output_dir, "run.json").write_text(json.dumps(info, indent=1, default=str), encoding="utf-8")
