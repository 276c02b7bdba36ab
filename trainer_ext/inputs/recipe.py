"""A training recipe: its keys, and the typed objects that it stands for."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trl
import yaml

from ..configs import GRPOConfig, ModelConfig, SFTConfig
from ..messages import InputError
from .settings import Given
from .typed import build, typed_values

SECRET = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)


@dataclass
class Script(trl.ScriptArguments):
    eval_dataset_name: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_as_chat: bool = False
    system_prompt: str | None = None
    num_processes: int | None = None
    resume_from_checkpoint: bool | str | None = None
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class GRPOScript(Script):
    reward_funcs: list[str] | None = None
    reward_model_name_or_path: str | None = None
    tools: list[str] | None = None


KINDS = {"grpo": (GRPOConfig, GRPOScript), "sft": (SFTConfig, Script)}


@dataclass(frozen=True)
class Recipe:
    """`values` are the keys that were set, in the file at `path` or by flags."""

    path: Path | None
    values: dict[str, Any]
    script: Any
    model: Any
    mixture: Any
    args: Any

    @classmethod
    def of(cls, method: str, path: Path | None, given: dict[str, Given]) -> "Recipe":
        config, script = KINDS[method]
        place, values = (
            str(path or "the command line"),
            typed_values(given, config, script, ModelConfig, trl.DatasetMixtureConfig),
        )
        for key in ("trust_remote_code", "model_init_kwargs"):
            trusted = values.get(key) and (values[key] is True or "trust_remote_code" in values[key])
            if trusted and given[key].place != "the command line":
                raise InputError(f"{given[key].place}: a recipe cannot allow remote code. Pass --trust_remote_code.")
        if not values.get("model_name_or_path"):
            raise InputError(f"{place}: `model_name_or_path` is missing.")
        if "use_peft" not in values and (unused := next((key for key in values if key.startswith("lora_")), None)):
            raise InputError(f"{given[unused].place}: `{unused}` has no effect without `use_peft: true`.")
        model = build(ModelConfig, values, place)
        mixture = build(trl.DatasetMixtureConfig, {**values, "datasets": list(values.get("datasets", ()))}, place)
        return cls(path, values, build(script, values, place), model, mixture, build(config, values, place))

    def save(self, folder: Path) -> None:
        """The file with the flags applied, less its secrets. It can be given as a recipe again."""
        values = {
            key: value
            for key, value in self.values.items()
            if not SECRET.search(key) or key in ("eos_token", "pad_token")
        }
        for key in ("env", "model_init_kwargs"):
            if isinstance(values.get(key), dict):
                values[key] = {name: value for name, value in values[key].items() if not SECRET.search(name)}
        if "datasets" in values:
            values["datasets"] = [vars(each) for each in values["datasets"]]
        folder.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        (folder / "resolved_recipe.yaml").write_text(text, encoding="utf-8")
