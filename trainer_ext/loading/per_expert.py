"""Adapters with one A and B for each expert's gate, up and down, as vLLM takes them and older PEFT saved them."""

import re
from collections import defaultdict
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from ..kernels.operands import Lora
from ..layers.experts import expert_count, experts_modules, weight_names
from ..messages import InputError

PREFIX = "base_model.model."
ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
KEY = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.lora_A\.weight")


def peft_layout(lora: Lora) -> tuple[Tensor, Tensor]:
    """A as (E * r, in), and B as (out, r * E)."""
    return lora.a.flatten(0, 1), lora.b.permute(2, 1, 0).flatten(1)


def fuse_experts(model: Any, config: LoraConfig, tensors: dict[str, Tensor]) -> bool:
    """Rewrite `tensors` and `config` for the model's stacked experts. False if the adapter is not per expert."""
    if not any(map(KEY.fullmatch, tensors)):
        return False
    found: dict[str, dict[str, dict[int, Lora]]] = defaultdict(lambda: defaultdict(dict))
    for parts in filter(None, map(KEY.fullmatch, list(tensors))):
        module = parts[0].removesuffix(".lora_A.weight")
        if f"{module}.lora_B.weight" not in tensors:
            raise InputError(f"The adapter lacks {module}.lora_B.weight.")
        a, b = tensors.pop(parts[0]), tensors.pop(f"{module}.lora_B.weight")
        role = ROLES.get(parts[3], parts[3])
        found[_own_name(parts[1], model)][role][int(parts[2])] = Lora(a, b.T, _scale(config, module, len(a)))
    for key in list(tensors):
        tensors[_own_name(key, model)] = tensors.pop(key)

    modules = dict(model.named_modules())
    others = {key[len(PREFIX) :].partition(".lora_")[0] for key in tensors if ".lora_" in key}
    routers = {name for name in others if name in modules and not isinstance(modules[name], nn.Linear | nn.Embedding)}
    config.target_modules, config.target_parameters = others - routers, [f"{name}.weight" for name in sorted(routers)]
    stacks, ranks, alphas = dict(experts_modules(model)), {}, {}
    for path, roles in found.items():
        if (stack := stacks.get(path.removeprefix(PREFIX))) is None:
            raise InputError(f"The adapter does not fit this model: it has no experts at {path}.")
        up, down = weight_names(stack)
        wanted = {up: ["gate_proj", "up_proj"][not stack.has_gate :], down: ["down_proj"]}
        if extra := roles.keys() - {*wanted[up], down}:
            raise InputError(f"The adapter does not fit this model: {path} has no {extra.pop()}.")
        adapted = [name for name in wanted if roles.keys() & wanted[name]]
        for name in adapted:
            lora = _stacked(path, stack, name, [roles.get(role, {}) for role in wanted[name]])
            key, rank = path + ".base_layer" * (name != adapted[-1]), lora.a.shape[1]
            tensors[f"{key}.lora_A.weight"], tensors[f"{key}.lora_B.weight"] = peft_layout(lora)
            target = f"{path.removeprefix(PREFIX)}.{name}"
            config.target_parameters.append(target)
            ranks[target], alphas[target] = rank, lora.scale * rank ** (0.5 if config.use_rslora else 1)
    config.rank_pattern, config.alpha_pattern = ranks | config.rank_pattern, alphas | config.alpha_pattern
    return True


def _own_name(key: str, model: Any) -> str:
    """transformers renames these modules as it loads a checkpoint."""
    renamed = {"mixtral": (".block_sparse_moe.", ".mlp."), "nemotron_h": (".backbone.", ".model.")}
    return key.replace(*renamed.get(model.config.model_type, ("", "")))


def _scale(config: LoraConfig, module: str, rank: int) -> float:
    key = get_pattern_key(config.alpha_pattern.keys(), module.removeprefix(PREFIX))
    return config.alpha_pattern.get(key, config.lora_alpha) / rank ** (0.5 if config.use_rslora else 1)


def _stacked(path: str, stack: Any, name: str, parts: list[dict[int, Lora]]) -> Lora:
    """Gate and up share their rank where they share their A. An expert that is left out gets zeros."""
    count, sides = expert_count(stack), stack.get_parameter(name).shape[1:]
    rows, columns = reversed(sides) if stack.is_transposed else sides
    height, given = rows // len(parts), [lora for part in parts for lora in part.values()]
    rank, scale = max(len(lora.a) for lora in given), given[0].scale
    a, b = torch.zeros(count, len(parts), rank, columns), torch.zeros(count, len(parts), rank, len(parts), height)
    for index, part in enumerate(parts):
        for expert, lora in part.items():
            if expert >= count or (lora.a.shape[1], *lora.b.shape) != (columns, len(lora.a), height):
                raise InputError(f"The adapter does not fit this model: expert {expert} of {path} has other shapes.")
            a[expert, index, : len(lora.a)] = lora.a
            b[expert, index, : len(lora.a), index] = lora.b.float() * (lora.scale / scale)
    b = b.flatten(3) if stack.is_concatenated else b.transpose(3, 4).flatten(3)
    if torch.equal(a[:, 0], a[:, -1]):
        return Lora(a[:, 0], b.sum(1), scale)
    return Lora(a.flatten(1, 2), b.flatten(1, 2), scale)
