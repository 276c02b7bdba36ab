"""Turn a user's LoraConfig into one that names its targets outright, and that stock PEFT reads the same way."""

import copy
import re
from collections.abc import Collection

from peft import LoraConfig, PeftConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..layers.experts import experts_modules, weight_names
from ..messages import InputError, say_once

NOT_ON_EXPERTS = ("use_dora", "lora_bias", "fan_in_fan_out", "velora_config", "kasa_config", "alora_invocation_tokens")


def resolve_targets(config: PeftConfig, model: nn.Module, quantised: bool = False) -> tuple[PeftConfig, float]:
    """The config to give PEFT, and a dropout to set afterwards on the dense layers alone.

    `model` may be on the meta device. The user's own config is left as it is.
    """
    if not isinstance(config, PeftConfig):
        raise InputError(f"peft_config must be a PEFT config, such as LoraConfig, not a {type(config).__name__}.")
    if not isinstance(config, LoraConfig):
        if quantised:
            raise InputError(f"Quantised weights train with LoRA only, not with a {type(config).__name__}.")
        return config, 0.0
    config = copy.deepcopy(config)
    if config.r < 1:
        raise InputError(f"The LoRA rank must be at least 1, not {config.r}.")
    experts = [f"{name}.{weight}" for name, module in experts_modules(model) for weight in weight_names(module)]
    if not config.target_modules and not config.target_parameters:
        config.target_modules = _attention_targets(model)
        config.target_parameters = sorted({".".join(name.split(".")[-2:]) for name in experts}) or None
    try:
        convert_peft_config_for_transformers(config, model, None)
        _convert_mlp_names(config, model, experts)
        _require_matches(config, model)
    except re.error as error:
        raise InputError(f"The LoRA target {error.pattern!r} is not a valid pattern: {error}.") from error
    except ValueError as error:
        raise InputError(str(error)) from error

    dropout = 0.0
    on_experts = any(_matches(target, experts) for target in config.target_parameters or ())
    if on_experts or quantised:
        where = "experts" if on_experts else "quantised weights"
        for option in NOT_ON_EXPERTS:
            if getattr(config, option):
                raise InputError(f"`{option}` does not work on {where}. Turn it off.")
        if config.init_lora_weights not in (True, False, "gaussian"):
            raise InputError(f"`init_lora_weights={config.init_lora_weights!r}` does not work on {where}.")
        if config.lora_dropout and on_experts:
            # Stock PEFT refuses a saved config that has both dropout and expert targets.
            dropout, config.lora_dropout = config.lora_dropout, 0.0
            say_once(f"lora_dropout={dropout} applies to the dense layers. The experts have no dropout.")
    return config, dropout


def _matches(target: str, names: Collection[str]) -> list[str]:
    return [name for name in names if name == target or name.endswith(f".{target}")]


def _attention_targets(model: nn.Module) -> set[str]:
    modules = dict(model.named_modules())
    found = {
        f"{name}.{child_name}"
        for name, module in modules.items()
        if type(module).__name__.endswith(("Attention", "GatedDeltaNet")) and not re.search("vision|visual|audio", name)
        for child_name, child in module.named_children()
        if isinstance(child, nn.Linear | Conv1D)
    }
    if not found:
        raise InputError(f"No attention projections were found in {type(model).__name__}. Set `target_modules`.")
    # The shortest ending that names attention layers only.
    targets = set()
    for name in found:
        endings = (".".join(name.split(".")[start:]) for start in reversed(range(name.count(".") + 1)))
        targets.add(next(end for end in endings if end in targets or found.issuperset(_matches(end, modules))))
    return targets


def _convert_mlp_names(config: LoraConfig, model: nn.Module, experts: list[str]) -> None:
    """PEFT sends gate_proj, up_proj and down_proj to the experts in some families. Do the same in the others."""
    if isinstance(config.target_modules, str) or not config.target_modules:
        return
    if any(_matches(target, experts) for target in config.target_parameters or ()):
        return
    named = {"gate_proj", "up_proj", "down_proj"} & set(config.target_modules)
    parameters = {name for name in named if _matches(name, experts)}
    if _matches("gate_up_proj", experts) and named - {"down_proj"}:
        if not {"gate_proj", "up_proj"} <= named:
            raise InputError("gate_proj and up_proj are one parameter in the experts: target both, or neither.")
        parameters.add("gate_up_proj")
        config.rank_pattern = {r".*\.gate_up_proj": 2 * config.r, **config.rank_pattern}
        config.alpha_pattern = {r".*\.gate_up_proj": 2 * config.lora_alpha, **config.alpha_pattern}
    if parameters:
        modules = [name for name, _ in model.named_modules()]
        config.target_modules = {t for t in config.target_modules if t not in named or _matches(t, modules)}
        config.target_parameters = sorted({*(config.target_parameters or ()), *parameters})


def _require_matches(config: LoraConfig, model: nn.Module) -> None:
    """PEFT is silent about a target that matches nothing as long as another one matches."""
    modules = [name for name, _ in model.named_modules()]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    missing = [target for target in config.target_parameters or () if not _matches(target, parameters)]
    if not isinstance(config.target_modules, str):
        missing += [target for target in config.target_modules or () if not _matches(target, modules)]
    elif config.target_modules.lower() != "all-linear":
        missing += [] if any(re.fullmatch(config.target_modules, n) for n in modules) else [config.target_modules]
    if missing:
        linear = {name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
        stacks = {f"experts.{weight}" for _, module in experts_modules(model) for weight in weight_names(module)}
        raise InputError(
            f"The LoRA target {', '.join(map(repr, sorted(missing)))} matches nothing in {type(model).__name__}."
            f" Its modules: {', '.join(sorted(linear))}. Its expert parameters: {', '.join(sorted(stacks)) or 'none'}."
        )
