"""An adapter in the layout that vLLM takes for its family."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.operands import Lora
from ..layers.experts import is_experts, weight_names
from ..loading.per_expert import PREFIX, peft_layout
from ..messages import InputError
from .adapted import lora_layers

# vLLM's `is_3d_moe_weight` models keep PEFT's stacked layout. The others take one A and B for each expert.
STACKED = ("gpt_oss", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "gemma4")
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def write_for_vllm(model: Any, config: LoraConfig, base_name: str, folder: Path) -> int:
    """Returns the rank. Every layer gets the same one, and a scale of 1, so no server has patterns to honour."""
    if option := next((name for name in ("use_dora", "modules_to_save") if getattr(config, name)), None):
        raise InputError(f"vLLM does not take an adapter with `{option}`. Use --to merged.")
    if config.bias != "none":
        raise InputError("vLLM does not take an adapter with trained biases. Use --to merged.")
    tensors, rank = vllm_tensors(model, "default")
    stacked = [f"experts.{name}" for name in ("gate_up_proj", "down_proj") if any("base_layer" in k for k in tensors)]
    leaves = {key.split(".")[-3] for key in tensors} - {"experts", "base_layer"}
    LoraConfig(
        r=rank, lora_alpha=rank, target_modules=sorted(leaves), target_parameters=stacked or None,
        task_type="CAUSAL_LM", base_model_name_or_path=base_name, revision=config.revision, inference_mode=True,
    ).save_pretrained(str(folder))  # fmt: skip
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return rank


def vllm_tensors(model: Any, adapter: str) -> tuple[dict[str, Tensor], int]:
    layers = dict(lora_layers(model))
    if embedding := next((name for name, layer in layers.items() if adapter in layer.lora_embedding_A), None):
        raise InputError(f"The adapter on {embedding} cannot be written for vLLM. Merge it instead.")
    layers = {name: layer for name, layer in layers.items() if adapter in layer.lora_A}
    rank, pairs, stacks = max(layer.r[adapter] for layer in layers.values()), {}, defaultdict(dict)  # type: ignore[var-annotated]
    for name, layer in layers.items():
        path, _, attribute = name.rpartition(".")
        count, missing = getattr(layer, "num_experts", 1), (0, 0, 0, rank - layer.r[adapter])
        a = layer.lora_A[adapter].weight.detach().cpu().unflatten(0, (count, -1))
        b = layer.lora_B[adapter].weight.detach().cpu().unflatten(1, (-1, count)).permute(2, 1, 0)
        lora = Lora(pad(a, missing), pad(b * layer.scaling[adapter], missing), 1.0)
        if is_experts(layer.get_base_layer()):
            stacks[path, layer.get_base_layer()][attribute] = lora
        else:
            pairs[path] = peft_layout(lora)
    for (path, stack), adapted in stacks.items():
        pairs |= _expert_pairs(model.config.model_type, path, stack, adapted)
    renamed = (".mlp.", ".block_sparse_moe." if model.config.model_type == "mixtral" else ".mlp.")
    return {
        f"{PREFIX}{path.replace(*renamed)}.lora_{side}.weight": tensor.clone(memory_format=torch.contiguous_format)
        for path, pair in pairs.items()
        for side, tensor in zip("AB", pair, strict=True)
    }, rank


def _expert_pairs(family: str, path: str, stack: Any, adapted: dict[str, Lora]) -> dict[str, tuple[Tensor, Tensor]]:
    """vLLM needs every projection, so one that has no adapter gets zeros."""
    some = next(iter(adapted.values())).a
    for name in set(weight_names(stack)) - adapted.keys():
        sides = stack.get_parameter(name).shape[1:]
        widths = sides if stack.is_transposed else sides[::-1]
        adapted[name] = Lora(
            some.new_zeros(*some.shape[:2], widths[0]), some.new_zeros(*some.shape[:2], widths[1]), 1.0
        )
    up, down = (adapted[name] for name in weight_names(stack))
    if family in STACKED:
        return {f"{path}.base_layer": peft_layout(up), path: peft_layout(down)}
    parts = {"up_proj": up, "down_proj": down}
    if stack.has_gate:
        halves = up.b.chunk(2, 2) if stack.is_concatenated else (up.b[..., ::2], up.b[..., 1::2])
        parts |= {"gate_proj": up._replace(b=halves[0]), "up_proj": up._replace(b=halves[1])}
    names = MIXTRAL_NAMES if family == "mixtral" else {}
    return {
        f"{path}.{expert}.{names.get(name, name)}": (lora.a[expert], lora.b[expert].T)
        for name, lora in parts.items()
        for expert in range(len(lora.a))
    }
