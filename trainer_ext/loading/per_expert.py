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
from .checkpoint import PROJECTIONS
from .patterns import LoraSize, LoraSizes

PREFIX = "base_model.model."
KEY = re.compile(
    r"(?P<path>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>gate_proj|up_proj|down_proj|w[123])\.lora_A\.weight"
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
    experts_by_path = dict(experts_modules(model))
    fused = {}
    sizes = {}
    for saved_path, projections in _take_factors(config, tensors).items():
        path = module_name(saved_path)
        if path not in experts_by_path:
            raise InputError(f"The adapter does not fit this model: it has no experts at {saved_path}.")
        experts = experts_by_path[path]
        up, down = weight_names(experts)
        parts_of = {up: ["gate_proj", "up_proj"] if experts.has_gate else ["up_proj"], down: ["down_proj"]}
        unknown = projections.keys() - {*parts_of[up], *parts_of[down]}
        if unknown:
            raise InputError(f"The adapter does not fit this model: {path} has no {unknown.pop()}.")
        adapted = [name for name in parts_of if projections.keys() & parts_of[name]]
        for name in adapted:
            lora = _stack_factors(path, experts, name, [projections.get(part, {}) for part in parts_of[name]])
            # PEFT nests the wrappers of one module, with that of the last parameter outside.
            key = f"{PREFIX}{path}" if name == adapted[-1] else f"{PREFIX}{path}.base_layer"
            fused[f"{key}.lora_A.weight"], fused[f"{key}.lora_B.weight"] = peft_layout(lora)
            rank = lora.a.shape[1]
            sizes[f"{path}.{name}"] = LoraSize(rank, lora.scale * _scale_divisor(config, rank))
    return fused, sizes


def _take_factors(config: LoraConfig, tensors: dict[str, Tensor]) -> dict[str, Projections]:
    """Remove the per-expert factors from `tensors`, and return them by the path of their experts module."""
    sizes = LoraSizes(config)
    layers: dict[str, Projections] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(KEY.fullmatch, list(tensors))):
        module = match[0].removesuffix(".lora_A.weight")
        if f"{module}.lora_B.weight" not in tensors:
            raise InputError(f"The adapter lacks {module}.lora_B.weight.")
        a = tensors.pop(match[0])
        b = tensors.pop(f"{module}.lora_B.weight")
        rank, alpha = sizes.checked(module.removeprefix(PREFIX), len(a))
        projection = layers[match["path"].removeprefix(PREFIX)][PROJECTIONS[match["projection"]]]
        projection[int(match["expert"])] = Lora(a, b.T, alpha / _scale_divisor(config, rank))
    return layers


def _scale_divisor(config: LoraConfig, rank: int) -> float:
    return rank**0.5 if config.use_rslora else rank


def _stack_factors(path: str, experts: nn.Module, name: str, parts: list[dict[int, Lora]]) -> Lora:
    """Join the factors of a stacked parameter's parts (gate and up, or down alone) into one pair.

    Gate and up share their rank where they share their A. An expert that is left out gets zeros.
    """
    num_experts = expert_count(experts)
    matrix_shape = experts.get_parameter(name).shape[1:]
    rows, columns = reversed(matrix_shape) if experts.is_transposed else matrix_shape
    part_rows = rows // len(parts)
    given = [lora for part in parts for lora in part.values()]
    rank = max(len(lora.a) for lora in given)
    scale = max(abs(lora.scale) for lora in given) or 1.0
    # Each part gets `rank` rows of A, and B is block-diagonal over the parts.
    a = torch.zeros(num_experts, len(parts), rank, columns)
    b = torch.zeros(num_experts, len(parts), rank, len(parts), part_rows)
    for index, part in enumerate(parts):
        for expert, lora in part.items():
            fits = lora.a.shape[1:] == (columns,) and lora.b.shape == (len(lora.a), part_rows)
            if expert >= num_experts or not fits:
                raise InputError(f"The adapter does not fit this model: expert {expert} of {path} has other shapes.")
            a[expert, index, : len(lora.a)] = lora.a
            b[expert, index, : len(lora.a), index] = lora.b.float() * (lora.scale / scale)
    b = b.flatten(3) if experts.is_concatenated else b.transpose(3, 4).flatten(3)
    if torch.equal(a[:, 0], a[:, -1]):
        return Lora(a[:, 0], b.sum(1), scale)
    return Lora(a.flatten(1, 2), b.flatten(1, 2), scale)
