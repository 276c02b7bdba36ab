"""The run that `doctor` sizes: from its flags, then from a recipe, then by default."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..memory.plan import check_offload
from ..memory.workload import Workload
from ..platforms.formats import FORMAT_CHOICES
from ..recipe.settings import Given, find_file, read_settings

RECIPE_PROMPT_TOKENS = 512  # A recipe does not say how long its prompts are.


@dataclass(frozen=True)
class DoctorSettings:
    model: str | None
    weight_format: str
    workload: Workload

    @classmethod
    def of(cls, options: Namespace) -> "DoctorSettings":
        names = ("model", "weight_format", *Workload.__dataclass_fields__)
        values = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
        if options.config:
            values = _recipe_values(options.config, options.prompt_tokens or RECIPE_PROMPT_TOKENS) | values
        model = values.pop("model", None)
        weight_format = values.pop("weight_format", "auto")
        workload = Workload(**values)
        if workload.prompt_tokens >= workload.tokens:
            raise InputError(f"--tokens counts the prompt too, so it must be more than {workload.prompt_tokens}.")
        return cls(model, weight_format, workload)


def _recipe_values(name: str, prompt_tokens: int) -> dict[str, Any]:
    """Return what a recipe that generates says, under the names of the flags."""
    path = find_file(name)
    given = read_settings(path)
    for key in ("model_name_or_path", "max_completion_length"):
        if key not in given:
            raise InputError(f"{path} has no `{key}`. Describe the run with --model, --tokens and --micro-batch.")
    weight_format = given["weight_format"].load() if "weight_format" in given else "auto"
    if weight_format not in FORMAT_CHOICES:
        raise InputError(f"{given['weight_format'].place}: `weight_format` must be one of {', '.join(FORMAT_CHOICES)}.")
    micro_batch = _integer(given, "per_device_train_batch_size", 8)
    steps = _integer(given, "steps_per_generation", _integer(given, "gradient_accumulation_steps", 1))
    ranks = _integer(given, "expert_parallel_size", 1)
    processes = _integer(given, "num_processes", ranks)
    rows = max(1, _integer(given, "generation_batch_size", micro_batch * steps * processes) // processes)
    return {
        "model": str(given["model_name_or_path"].load()),
        "weight_format": weight_format,
        "completions": rows * (1 + _integer(given, "max_staleness", 0, low=0)),
        "tokens": prompt_tokens + _integer(given, "max_completion_length", None),
        "prompt_tokens": prompt_tokens,
        "num_generations": _integer(given, "num_generations", Workload.num_generations),
        "micro_batch": micro_batch,
        "lora_rank": _integer(given, "lora_r", Workload.lora_rank),
        "lora_expert_rank": _optional_integer(given, "lora_expert_r"),
        "ranks": ranks,
        "cpu_offload": _offloaded_parts(given.get("cpu_offload")),
    }


def _offloaded_parts(setting: Given | None) -> list[str] | None:
    value = setting.load() if setting else None
    if setting is None or value is None:
        return None
    parts = value if isinstance(value, list) else [value]
    try:
        check_offload(parts)
    except InputError as error:
        raise InputError(f"{setting.place}: {error}") from error
    return parts


def _optional_integer(given: dict[str, Given], key: str) -> int | None:
    return _integer(given, key, None) if key in given and given[key].load() is not None else None


def _integer(given: dict[str, Given], key: str, default: int | None, low: int = 1) -> int:
    value = given[key].load() if key in given else None
    if value is None:
        value = default
    if not isinstance(value, int) or isinstance(value, bool) or value < low:
        raise InputError(f"{given[key].place}: `{key}` must be an integer, at least {low}, not {value!r}.")
    return value
