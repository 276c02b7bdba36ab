"""An adapter in the layout that vLLM takes for its family."""

from collections import defaultdict
from pathlib import Path

import torch
from peft import LoraConfig
from peft.tuners.lora.layer import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ..errors import InputError
from ..kernels.operands import Lora
from ..layers.experts import experts_modules, is_experts, weight_names
from ..loading.per_expert import PREFIX, peft_layout
from ..models.specs import spec_of
from .adapted import lora_layers
from .checkpoint_names import CheckpointNames

ADAPTER = "default"

# A module's lora_A and lora_B, as PEFT stores them.
Factors = tuple[Tensor, Tensor]


def write_for_vllm(model: PreTrainedModel, config: LoraConfig, base_name: str, folder: Path) -> int:
    """Write the adapter that `model` holds, and return its rank.

    Every layer gets the same rank and a scale of 1, so no server has patterns to honor.
    """
    for option in ("use_dora", "modules_to_save", "trainable_token_indices"):
        if getattr(config, option):
            raise InputError(f"vLLM does not take an adapter with `{option}`. Use --to merged.")
    if config.bias != "none":
        raise InputError("vLLM does not take an adapter with trained biases. Use --to merged.")
    layers = served_layers(model)
    rank = max(layer.r[ADAPTER] for layer in layers.values())
    factors, modules, parameters = _convert(model, layers, rank)
    tensors = {
        f"{PREFIX}{path}.lora_{side}.weight": tensor.clone(memory_format=torch.contiguous_format)
        for path, pair in factors.items()
        for side, tensor in zip("AB", pair, strict=True)
    }
    LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(modules),
        target_parameters=sorted(parameters) or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_name,
        revision=config.revision,
        inference_mode=True,
    ).save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return rank


def served_layers(model: PreTrainedModel) -> dict[str, LoraLayer]:
    """Return the LoRA layers of the language model, by parameter. vLLM leaves out those of a vision or audio tower."""
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    layers = {}
    for name, layer in lora_layers(model):
        if ADAPTER in layer.lora_embedding_A:
            raise InputError(f"The adapter on {name} cannot be written for vLLM. Merge it instead.")
        if ADAPTER in layer.lora_A and layer in inside:
            layers[name] = layer
    if not layers:
        raise InputError("vLLM adapts the language model only, and this adapter has no part in it. Use --to merged.")
    return layers


def _convert(
    model: PreTrainedModel, layers: dict[str, LoraLayer], rank: int
) -> tuple[dict[str, Factors], set[str], set[str]]:
    """Return the factors by vLLM's module names, and the `target_modules` and `target_parameters` that they fill."""
    names = CheckpointNames(model)
    factors = {}
    modules = set()
    parameters = set()
    stacks: dict[tuple[str, nn.Module], dict[str, Lora]] = defaultdict(dict)
    for name, layer in layers.items():
        path, _, attribute = name.rpartition(".")
        base = layer.get_base_layer()
        if is_experts(base):
            stacks[path, base][attribute] = _padded(layer, rank)
            continue
        stored = names.layer(path)
        if isinstance(base, nn.Linear):
            modules.add(stored)
        elif _is_served_router(model, stored, attribute):
            parameters.add(f"{stored}.weight")
        else:
            raise InputError(f"vLLM applies no adapter to {name}. Use --to merged.")
        factors[stored] = peft_layout(_padded(layer, rank))
    for (path, stack), adapted in stacks.items():
        complete = _with_zeros(stack, adapted)
        stored = names.experts(path)
        if model.config.model_type in spec_of(model.config).vllm_stacked_lora:
            up, down = complete.values()
            factors |= {f"{stored}.base_layer": peft_layout(up), stored: peft_layout(down)}
            parameters |= {f"{stored}.{parameter}" for parameter in complete}
            continue
        for parameter, lora in complete.items():
            projections = names.projections(path, parameter)
            factors |= _per_expert(stored, stack, projections, lora)
            modules.update(projections)
    return factors, modules, parameters


def _is_served_router(model: PreTrainedModel, stored: str, attribute: str) -> bool:
    """vLLM's routers are linear layers, and it skips their adapters where the experts have no gate."""
    gated = all(stack.has_gate for _, stack in experts_modules(model))
    return gated and attribute == "weight" and stored.endswith((".gate", ".router"))


def _padded(layer: LoraLayer, rank: int) -> Lora:
    """Return a layer's factors on the host, with zeros up to `rank` and the scale folded into B."""
    count = getattr(layer, "num_experts", 1)
    missing = (0, 0, 0, rank - layer.r[ADAPTER])
    a = layer.lora_A[ADAPTER].weight.detach().cpu().unflatten(0, (count, -1))
    b = layer.lora_B[ADAPTER].weight.detach().cpu().unflatten(1, (-1, count)).permute(2, 1, 0)
    return Lora(pad(a, missing), pad(b * layer.scaling[ADAPTER], missing), 1.0)


def _with_zeros(stack: nn.Module, adapted: dict[str, Lora]) -> dict[str, Lora]:
    """Return factors for both of a stack's parameters. vLLM needs both, so one that has no adapter gets zeros."""
    template = next(iter(adapted.values())).a
    complete = {}
    for name in weight_names(stack):
        matrix_shape = stack.get_parameter(name).shape[1:]
        inputs, outputs = matrix_shape if stack.is_transposed else matrix_shape[::-1]
        if name in adapted:
            complete[name] = adapted[name]
        else:
            complete[name] = Lora(
                template.new_zeros(*template.shape[:2], inputs), template.new_zeros(*template.shape[:2], outputs), 1
            )
    return complete


def _per_expert(path: str, stack: nn.Module, projections: list[str], lora: Lora) -> dict[str, Factors]:
    """Split one stacked parameter's factors by expert and by projection. Gate and up share their A."""
    count = len(projections)
    parts = lora.b.chunk(count, 2) if stack.is_concatenated else [lora.b[..., start::count] for start in range(count)]
    return {
        f"{path}.{expert}.{projection}": (lora.a[expert], b[expert].T)
        for projection, b in zip(projections, parts, strict=True)
        for expert in range(len(lora.a))
    }
