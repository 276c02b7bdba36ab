"""Bring a saved LoRA's keys and config into line with the model that it goes on. Its tensors say what it targets."""

import re

from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ..errors import InputError
from ..layers.experts import expert_count, is_experts
from .patterns import LoraSize, LoraSizes, write_sizes
from .per_expert import PREFIX, fuse_experts, is_per_expert

# PEFT compiles every pattern again for every module once they overflow the 512 entries of `re`'s cache.
MAX_PATTERNS = 256
# Where a key's module path ends: at what PEFT adds to it, or else before the parameter's name.
_END_OF_PATH = re.compile(r"\.(lora_|base_layer\.|original_module\.|modules_to_save\.|token_adapter\.|\w+$)")
_FACTOR_A = re.compile(r"(?P<path>.+?)(?P<nesting>(\.base_layer)*)\.(lora_A\.weight|lora_embedding_A)")


class ModelNames:
    """Finds a model's modules under the names that they have in its checkpoint, or in its text model alone."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.weights = dict.fromkeys((f"{name}.weight" for name in self.modules), True)
        self.renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        self.prefix = model.base_model_prefix
        decoder = model.get_decoder()
        self.decoder = next((name for name, module in self.modules.items() if module is decoder), "")

    def module(self, name: str) -> str:
        """Return the model's name for a module, or `name` if the model has no such module."""
        if name in self.modules:
            return name
        renamed = rename_source_key(f"{name}.weight", self.renamings, [], self.prefix, self.weights)[0]
        candidates = (
            renamed.removesuffix(".weight"),
            re.sub(r"^model(\.language_model)?(?=\.)", self.decoder, name),
            f"{self.decoder.rpartition('.')[0]}.{name}",
        )
        return next((candidate for candidate in candidates if candidate in self.modules), name)

    def key(self, key: str) -> str:
        """Return the key of an adapter's tensor, with the model's name for its module."""
        end = _END_OF_PATH.search(key)
        if end is None or not key.startswith(PREFIX):
            return key
        return PREFIX + self.module(key[len(PREFIX) : end.start()]) + key[end.start() :]


def fit_lora(
    model: PreTrainedModel, names: ModelNames, config: LoraConfig, saved: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return a saved adapter's tensors under the model's keys, and change `config` so that PEFT builds just those.

    A config that already does so keeps its targets. No rank is taken on trust, so nothing absurd is allocated.
    """
    tensors = dict(saved)
    named_parameters = set(config.target_parameters or ())
    fused: dict[str, Tensor] = {}
    parameters: dict[str, LoraSize] = {}
    if is_per_expert(tensors):
        fused, parameters = fuse_experts(model, config, tensors, names.module)
    else:
        convert_peft_config_for_transformers(config, model, None)
    modules, other_parameters = _targets(names, config, tensors)
    parameters |= other_parameters
    renamed = {names.key(key): tensor for key, tensor in tensors.items()}
    if not modules and not parameters:
        raise InputError("The adapter does not fit this model: none of its LoRA tensors has a place in it.")

    # PEFT now sends the MLP's names to the experts. Before 0.19 it skipped them, and saved nothing for them.
    converted = set(config.target_parameters or ()) - named_parameters
    unsaved = any(not any(_ends_with(name, target) for name in parameters) for target in converted)
    explicit = bool(fused) or unsaved or renamed.keys() != tensors.keys()
    if explicit:
        config.target_modules = set(modules)
        config.target_parameters = sorted(parameters) or None
        config.exclude_modules = None
        config.layers_to_transform = None
        config.layers_pattern = None
        config.modules_to_save = _saved_modules(names, config.modules_to_save or [], renamed) or None
    if explicit or len(config.rank_pattern or ()) + len(config.alpha_pattern or ()) > MAX_PATTERNS:
        write_sizes(config, modules | parameters)
    return renamed | fused


def _ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def _targets(
    names: ModelNames, config: LoraConfig, tensors: dict[str, Tensor]
) -> tuple[dict[str, LoraSize], dict[str, LoraSize]]:
    """Return the modules and the parameters that `tensors` adapt, by the model's names."""
    sizes = LoraSizes(config)
    modules = {}
    parameters = {}
    for key, tensor in tensors.items():
        match = _FACTOR_A.fullmatch(key.removeprefix(PREFIX))
        if match is None or names.module(match["path"]) not in names.modules:
            continue
        saved_path = match["path"]
        path = names.module(saved_path)
        module = names.modules[path]
        attribute = _target_attribute(module, (saved_path, path), config, match["nesting"].count("."))
        if attribute is None:
            modules[path] = sizes.checked(saved_path, len(tensor))
            continue
        weight = module.get_parameter(attribute)
        count = len(weight) if weight.ndim == 3 else 1
        if is_experts(module):
            count = expert_count(module)
        if len(tensor) % count:
            raise InputError(f"The adapter does not fit this model: size mismatch for {key}, with {count} experts.")
        parameters[f"{path}.{attribute}"] = sizes.checked(f"{saved_path}.{attribute}", len(tensor) // count)
    return modules, parameters


def _target_attribute(module: nn.Module, paths: tuple[str, str], config: LoraConfig, depth: int) -> str | None:
    """Return the parameter that a factor adapts, or None if it adapts the module. `depth` counts its `.base_layer`."""
    attributes = [name for name, _ in module.named_parameters(recurse=False)]
    targeted = [
        name
        for name in attributes
        if any(_ends_with(f"{path}.{name}", target) for path in paths for target in config.target_parameters or ())
    ]
    if depth < len(targeted):
        return targeted[-1 - depth]
    # A router is a linear layer in the checkpoint, and a module with a bare weight in the model.
    is_router = "weight" in attributes and type(module).__name__.endswith(("Router", "Gate", "Gating"))
    return "weight" if is_router and not isinstance(module, nn.Linear) else None


def _saved_modules(names: ModelNames, endings: list[str], tensors: dict[str, Tensor]) -> list[str]:
    """Return `modules_to_save` without its matches that have no tensors, such as a vision tower's norms."""
    parents = {key.rsplit(".", depth)[0].removeprefix(PREFIX) for key in tensors for depth in range(1, key.count("."))}
    kept: list[str] = []
    for ending in endings:
        matches = [name for name in names.modules if _ends_with(name, ending)]
        present = [name for name in matches if name in parents]
        kept += present if present and present != matches else [ending]
    return kept
