"""Which weights can be held quantized, and rounding float ones to a format."""

import re

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.operands import Weight
from ..kernels.quant import quant_ref
from ..layers.experts import is_experts, weight_names
from ..layers.parameter_ref import ParameterRef
from ..layers.quantized_tensor import QuantizedTensor, stack_weights
from ..layers.weight_reads import directly_read_layers
from ..log import log_once
from .heads import classifier_head

# Routers decide discretely, so rounding them costs most. The others are not read through our kernels.
STAY_FLOAT = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|lora_\w+|modules_to_save|\w*(vision|visual|audio)\w*)(\.|$)"
)
WORK_ELEMENTS = 2**25


def kernel_weights(model: nn.Module) -> list[str]:
    """Return the parameters that only our kernels read, and that can therefore be in any format."""
    float_layers = {model.get_output_embeddings(), *directly_read_layers(model)}  # type: ignore[operator]
    names = []
    for path, module in model.named_modules():
        is_linear = type(module).__name__ == "Linear" and isinstance(module, nn.Linear)
        if is_experts(module):
            names += [f"{path}.{name}" for name in weight_names(module)]
        elif is_linear and module not in float_layers and not STAY_FLOAT.search(path):
            names.append(f"{path}.weight")
    head = classifier_head(model)
    return [name for name in names if name not in head]


def slots_to_round(model: nn.Module, format: str) -> dict[str, ParameterRef]:
    """Return the weights of a float model that `format` quantizes. Experts that would stay float are refused."""
    for module in model.modules():
        holds_matrices = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        if "Expert" in type(module).__name__ and holds_matrices and not is_experts(module):
            raise InputError(
                f"weight_format={format} cannot quantize the experts of {type(model).__name__}:"
                f" {type(module).__name__} is not in transformers' experts registry. Use weight_format=bf16."
            )
    slots = {name: ParameterRef.of(model, name) for name in kernel_weights(model)}
    group = 1 if format == "fp8" else quant_ref.SCALE_BLOCKS[format][1]
    for name in [name for name, slot in slots.items() if slot.stack_shape[2] % group]:
        slot = slots.pop(name)
        if is_experts(slot.module):
            raise InputError(
                f"{format} needs input widths that are multiples of {group}, and {name} has {slot.stack_shape[2]}."
                " Use weight_format=fp8."
            )
        log_once(f"Layers with {slot.stack_shape[2]} inputs stay unquantized: {format} needs a multiple of {group}.")
    return slots


def rounded(name: str, slot: ParameterRef, stack: Tensor, format: str, device: torch.device) -> Weight:
    """Round a float [E, out, in] on `device`, a few matrices at a time."""

    def encode(piece: Tensor) -> Weight:
        piece = piece.to(device)
        if not piece.isfinite().all():
            raise InputError(f"{name} holds values that are not finite, so it cannot be quantized.")
        return quant_ref.quantize(piece, format, slot.parts)

    return stack_weights(map(encode, stack.split(max(1, WORK_ELEMENTS // stack[0].numel()))), len(stack), device)


def quantize_model(model: nn.Module, format: str, fp8_activations: bool, device: torch.device | None) -> None:
    """Quantize in place, one weight at a time. Each is freed as its codes arrive on `device`, by default its own."""
    for name, slot in slots_to_round(model, format).items():
        values = getattr(slot.module, slot.attribute).detach()
        if not isinstance(values, QuantizedTensor):
            stack = values[None] if values.ndim == 2 else values.mT if slot.transposed else values
            slot.hold(rounded(name, slot, stack, format, device or values.device), fp8_activations)
