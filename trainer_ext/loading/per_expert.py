"""Adapters with one A and B for each expert's gate, up and down, as vLLM takes them and older PEFT saved them."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch
from peft import LoraConfig
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.operands import Lora
from ..layers.experts import expert_count, experts_modules, weight_names
from .patterns import LoraSize, LoraSizes

PREFIX = "base_model.model."
ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
KEY = re.compile(
    r"(?P<path>.+\.experts)\.(?P<expert>\d+)\.(?P<role>gate_proj|up_proj|down_proj|w[123])\.lora_A\.weight"
)

# One layer's factors, by projection and then by expert.
Projections = dict[str, dict[int, Lora]]


def peft_layout(lora: Lora) -> tuple[Tensor, Tensor]:
    """Return A as (E * r, in), and B as (out, r * E)."""
    return lora.a.flatten(0, 1), lora.b.permute(2, 1, 0).flatten(1)


def is_per_expert(tensors: dict[str, Tensor]) -> bool:
    """Return whether an adapter has separate factors for each expert."""
    return any(map(KEY.fullmatch, tensors))


def fuse_experts(
    model: nn.Module, config: LoraConfig, tensors: dict[str, Tensor], module_name: Callable[[str], str]
) -> tuple[dict[str, Tensor], dict[str, LoraSize]]:
    """Take the experts' factors out of `tensors`, and return them stacked, with the size of each target parameter.

    `module_name` turns a module's name in the adapter into its name in the model.
    """
    stacks = dict(experts_modules(model))
    fused = {}
    sizes = {}
    for saved_path, projections in _take_factors(config, tensors).items():
        path = module_name(saved_path)
        if path not in stacks:
            raise InputError(f"The adapter does not fit this model: it has no experts at {saved_path}.")
        stack = stacks[path]
        up, down = weight_names(stack)
        roles = {up: ["gate_proj", "up_proj"] if stack.has_gate else ["up_proj"], down: ["down_proj"]}
        unknown = projections.keys() - {*roles[up], *roles[down]}
        if unknown:
            raise InputError(f"The adapter does not fit this model: {path} has no {unknown.pop()}.")
        adapted = [name for name in roles if projections.keys() & roles[name]]
        for name in adapted:
            lora = _stacked(path, stack, name, [projections.get(role, {}) for role in roles[name]])
            # PEFT nests the wrappers of one module, with that of the last parameter outside.
            key = f"{PREFIX}{path}" if name == adapted[-1] else f"{PREFIX}{path}.base_layer"
            fused[f"{key}.lora_A.weight"], fused[f"{key}.lora_B.weight"] = peft_layout(lora)
            rank = lora.a.shape[1]
            sizes[f"{path}.{name}"] = LoraSize(rank, lora.scale * _scale_divisor(config, rank))
    return fused, sizes


def _take_factors(config: LoraConfig, tensors: dict[str, Tensor]) -> dict[str, Projections]:
    sizes = LoraSizes(config)
    layers: dict[str, Projections] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(KEY.fullmatch, list(tensors))):
        module = match[0].removesuffix(".lora_A.weight")
        if f"{module}.lora_B.weight" not in tensors:
            raise InputError(f"The adapter lacks {module}.lora_B.weight.")
        a = tensors.pop(match[0])
        b = tensors.pop(f"{module}.lora_B.weight")
        rank, alpha = sizes.checked(module.removeprefix(PREFIX), len(a))
        projection = layers[match["path"].removeprefix(PREFIX)][ROLES.get(match["role"], match["role"])]
        projection[int(match["expert"])] = Lora(a, b.T, alpha / _scale_divisor(config, rank))
    return layers


def _scale_divisor(config: LoraConfig, rank: int) -> float:
    return rank**0.5 if config.use_rslora else rank


def _stacked(path: str, stack: nn.Module, name: str, parts: list[dict[int, Lora]]) -> Lora:
    """Join the factors of a stacked parameter's parts (gate and up, or down alone) into one pair.

    Gate and up share their rank where they share their A. An expert that is left out gets zeros.
    """
    count = expert_count(stack)
    sides = stack.get_parameter(name).shape[1:]
    rows, columns = reversed(sides) if stack.is_transposed else sides
    part_rows = rows // len(parts)
    given = [lora for part in parts for lora in part.values()]
    rank = max(len(lora.a) for lora in given)
    scale = max(abs(lora.scale) for lora in given) or 1.0
    a = torch.zeros(count, len(parts), rank, columns)
    b = torch.zeros(count, len(parts), rank, len(parts), part_rows)
    for index, part in enumerate(parts):
        for expert, lora in part.items():
            if expert >= count or (*lora.a.shape[1:], *lora.b.shape) != (columns, len(lora.a), part_rows):
                raise InputError(f"The adapter does not fit this model: expert {expert} of {path} has other shapes.")
            a[expert, index, : len(lora.a)] = lora.a
            b[expert, index, : len(lora.a), index] = lora.b.float() * (lora.scale / scale)
    b = b.flatten(3) if stack.is_concatenated else b.transpose(3, 4).flatten(3)
    if torch.equal(a[:, 0], a[:, -1]):
        return Lora(a[:, 0], b.sum(1), scale)
    return Lora(a.flatten(1, 2), b.flatten(1, 2), scale)
