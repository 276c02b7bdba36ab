"""Check that a reward model, given by name, has a trained classification head.

TRL loads such a name with `AutoModelForSequenceClassification`, which puts a random head on any other checkpoint.
"""

from typing import Any

from peft import TaskType
from transformers import AutoModelForSequenceClassification

from ..errors import InputError
from .adapters import CONFIG_NAME
from .heads import classifier_task
from .model_files import find_file, read_config_file, read_json
from .source import HUB_OPTIONS


def check_reward_models(reward_funcs: object, model_init_kwargs: dict[str, Any] | None) -> None:
    """Refuse a name among GRPO's `reward_funcs` that is no classifier's. Only config files are read."""
    given = model_init_kwargs or {}
    # TRL loads reward models with the policy's options, apart from its revision.
    hub = {key: given[key] for key in HUB_OPTIONS if key != "revision" and given.get(key) is not None}
    for reward in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        if isinstance(reward, str):
            _check_reward_model(reward, hub)


def _check_reward_model(name: str, hub: dict[str, Any]) -> None:
    adapter_path = find_file(name, CONFIG_NAME, hub)
    adapter = read_json(adapter_path) if adapter_path else {}
    if adapter.get("task_type") == TaskType.SEQ_CLS or adapter.get("modules_to_save"):
        return  # The adapter may bring the head.
    config_path = find_file(name, "config.json", hub)
    base = adapter.get("base_model_name_or_path")
    if config_path is None and isinstance(base, str):
        config_path = find_file(base, "config.json", hub)
    if config_path is None:
        raise InputError(f"The reward model {name} cannot be read: no config.json was found for it.")

    config = read_config_file(config_path)
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures):
        return  # The config does not say what was saved.
    # A checkpoint's own code may give its classifier any name.
    has_custom_classifier = AutoModelForSequenceClassification.__name__ in (config.get("auto_map") or ())
    saved_class = str(architectures[0])
    is_language_model = saved_class.endswith("ForCausalLM")
    if classifier_task(saved_class) or (has_custom_classifier and not is_language_model):
        return
    raise InputError(
        f"The reward model {name} is a {saved_class}, which has no classification head, so its rewards would be random."
        " Name a checkpoint of a sequence classifier, such as one that TRL's RewardTrainer saved, or pass a loaded"
        " model in `reward_funcs`."
    )
