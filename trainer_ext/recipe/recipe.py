"""A training recipe: its keys, and the typed objects that it stands for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import trl
from peft import PeftConfig
from pydantic import BeforeValidator
from trl.scripts.utils import DatasetConfig

from ..configs import GRPOConfig, ModelConfig, SFTConfig
from ..errors import InputError
from ..loading.adapters import is_adapter
from .environment import read_environment
from .settings import COMMAND_LINE, Given, find_near
from .typed import build, typed_values

# A recipe's LoRA keys, and their names in a saved adapter's config.
_LORA_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "lora_task_type": "task_type",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


@dataclass
class Script(trl.ScriptArguments):
    """The keys of a recipe that belong to neither the trainer's config nor the model's."""

    adapter: str | None = None
    eval_dataset_name: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_as_chat: bool = False
    system_prompt: str | None = None
    num_processes: int | None = None
    resume_from_checkpoint: bool | str | None = None
    env: list[str] = field(default_factory=list)


@dataclass
class GRPOScript(Script):
    reward_funcs: list[str] | None = None
    reward_model_name_or_path: str | None = None
    tools: list[str] | None = None


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


@dataclass
class DatasetSource(DatasetConfig):
    """An entry of `datasets`, in which one column may be named without a list."""

    path: str
    columns: Annotated[list[str] | None, BeforeValidator(_as_list)] = None


@dataclass
class Mixture(trl.DatasetMixtureConfig):
    """TRL's dataset mixture, checked before any data is read."""

    datasets: list[DatasetSource] = field(default_factory=list)

    def __post_init__(self) -> None:
        fractions = [source.fraction for source in self.datasets if source.fraction is not None]
        if fractions and not (len(fractions) == len(self.datasets) and min(fractions) >= 0 and max(fractions) > 0):
            raise ValueError("`fraction` must be a positive number for every dataset in `datasets`, or for none.")
        if self.streaming and (fractions or self.test_split_size):
            raise ValueError("`fraction` and `test_split_size` need whole datasets, and `streaming` is set.")


METHODS = {"grpo": (GRPOConfig, GRPOScript), "sft": (SFTConfig, Script)}


@dataclass(frozen=True)
class Recipe:
    """`values` are the keys that were set, in the file at `path` or by flags. Of `env`, they have the names only."""

    path: Path | None
    values: dict[str, Any]
    script: Script
    model: ModelConfig
    mixture: Mixture
    args: GRPOConfig | SFTConfig
    peft_config: PeftConfig | None

    @classmethod
    def of(cls, method: str, path: Path | None, given: dict[str, Given]) -> "Recipe":
        """Check the settings of a run of `method`, and build its configs."""
        config_class, script_class = METHODS[method]
        place = str(path or COMMAND_LINE)
        settings = {key: setting for key, setting in given.items() if key != "env"}
        values = typed_values(settings, config_class, script_class, ModelConfig, Mixture)
        if "env" in given:
            values["env"] = list(read_environment(given["env"]))
        _refuse_remote_code(values, given)
        if values.get("adapter"):
            values["adapter"] = str(find_near(values["adapter"], path) or values["adapter"])
        if not values.get("model_name_or_path"):
            raise InputError(f"{place}: `model_name_or_path` is missing.")
        model = build(ModelConfig, values, place)
        return cls(
            path,
            values,
            build(script_class, values, place),
            model,
            build(Mixture, values, place),
            build(config_class, values, place),
            _peft_config(model, values, given),
        )


def _refuse_remote_code(values: dict[str, Any], given: dict[str, Given]) -> None:
    allowed_by = {
        "trust_remote_code": values.get("trust_remote_code"),
        "model_init_kwargs": "trust_remote_code" in (values.get("model_init_kwargs") or ()),
    }
    for key, allowed in allowed_by.items():
        if allowed and given[key].place != COMMAND_LINE:
            raise InputError(f"{given[key].place}: a recipe cannot allow remote code. Pass --trust_remote_code.")


def _peft_config(model: ModelConfig, values: dict[str, Any], given: dict[str, Given]) -> PeftConfig | None:
    """Return the config of a new adapter. A saved adapter has its own, and the recipe must not contradict it."""
    init_kwargs = values.get("model_init_kwargs")
    options = {"revision": model.model_revision, **(init_kwargs if isinstance(init_kwargs, dict) else {})}
    adapter = values.get("adapter") or options.get("adapter")
    hub = {"token": options.get("token")}
    if not adapter and is_adapter(model.model_name_or_path, options):
        adapter = model.model_name_or_path
        hub["revision"] = options["revision"]
    if adapter:
        _check_saved_adapter(adapter, hub, model, values, given)
        return None
    unused = [key for key in values if key.startswith("lora_")]
    if unused and "use_peft" not in values:
        raise InputError(f"{given[unused[0]].place}: `{unused[0]}` has no effect without `use_peft: true`.")
    try:
        return trl.get_peft_config(model)
    except ValueError as error:
        raise InputError(f"The LoRA settings cannot be used: {error}") from error


def _check_saved_adapter(
    adapter: str, hub: dict[str, Any], model: ModelConfig, values: dict[str, Any], given: dict[str, Given]
) -> None:
    if values.get("use_peft") is False:
        raise InputError(f"The adapter {adapter} goes on training as an adapter, and `use_peft` is false.")
    keys = [key for key in _LORA_KEYS if values.get(key) is not None]
    if not keys:
        return
    try:
        saved = PeftConfig.from_pretrained(adapter, **hub)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"The adapter {adapter} cannot be read: {error}") from error
    for key in keys:
        wanted = _comparable(getattr(model, key))
        found = _comparable(getattr(saved, _LORA_KEYS[key], None))
        if wanted != found:
            conflict = f"`{key}` is {wanted}, and the adapter {adapter} has {found}"
            raise InputError(f"{given[key].place}: {conflict}. It keeps its own settings, so remove the key.")


def _comparable(value: object) -> object:
    return sorted(value) if isinstance(value, list | set) else value
