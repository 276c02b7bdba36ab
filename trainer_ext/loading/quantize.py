"""Which weights can be held quantized, and rounding float ones to a format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.operands import Weight
from ..kernels.quant import quant_ref
from ..layers.experts import is_experts, weight_names
from ..layers.quantized_tensor import QuantizedTensor
from ..layers.weight_reads import directly_read_layers
from ..log import log_once
from .heads import classifier_head

# Routers decide discretely, so rounding them costs most. The others are not read through our kernels.
STAY_FLOAT = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|lora_\w+|modules_to_save|\w*(vision|visual|audio)\w*)(\.|$)"
)
WORK_ELEMENTS = 2**25


@dataclass(frozen=True)
class Slot:
    """A parameter's place in the model, with its logical shape and dtype."""

    module: nn.Module
    attribute: str
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "Slot":
        path, _, attribute = name.rpartition(".")
        parameter = model.get_parameter(name)
        return cls(model.get_submodule(path), attribute, parameter.shape, parameter.dtype)

    @property
    def transposed(self) -> bool:
        return is_experts(self.module) and bool(self.module.is_transposed)

    @property
    def parts(self) -> int:
        return 2 if self.attribute == "gate_up_proj" and self.module.is_concatenated else 1

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """[E, out, in]"""
        count, rows, columns = (1, *self.shape)[-3:]
        return (count, columns, rows) if self.transposed else (count, rows, columns)

    def part(self, own: slice) -> "Slot":
        """For some of its experts."""
        return replace(self, shape=torch.Size((own.stop - own.start, *self.shape[1:])))

    def hold(self, weight: Weight, fp8_activations: bool) -> None:
        tensor = QuantizedTensor(weight, self.shape, self.dtype, fp8_activations)
        setattr(self.module, self.attribute, nn.Parameter(tensor, requires_grad=False))

    def hold_decoded(self, weight: Weight) -> None:
        stack = torch.stack([quant_ref.dequantize(weight, expert).to(self.dtype) for expert in range(len(weight.data))])
        self.hold_floats(stack)

    def hold_floats(self, stack: Tensor) -> None:
        values = (stack.mT if self.transposed else stack).reshape(self.shape).contiguous()
        setattr(self.module, self.attribute, nn.Parameter(values))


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


def slots_to_round(model: nn.Module, format: str) -> dict[str, Slot]:
    """Return the weights of a float model that `format` quantizes. Experts that would stay float are refused."""
    for module in model.modules():
        holds_matrices = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        if "Expert" in type(module).__name__ and holds_matrices and not is_experts(module):
            raise InputError(
                f"weight_format={format} cannot quantize the experts of {type(model).__name__}:"
                f" {type(module).__name__} is not in transformers' experts registry. Use weight_format=bf16."
            )
    slots = {name: Slot.of(model, name) for name in kernel_weights(model)}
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


def some_of(weight: Weight, own: slice) -> Weight:
    return weight.map(lambda tensor: tensor[own])


def joined(weights: Iterable[Weight], count: int, device: torch.device) -> Weight:
    """Stack weights of `count` matrices in all on `device`, holding one piece at a time beside the result."""
    stacks: dict = {}
    start = 0
    for weight in weights:
        for name, piece in weight.tensors().items():
            if name not in stacks:
                stacks[name] = torch.empty(count, *piece.shape[1:], dtype=piece.dtype, device=device)
            stacks[name][start : start + len(piece)] = piece
        start += len(weight.data)
    return replace(weight, **stacks)


def rounded(name: str, slot: Slot, stack: Tensor, format: str, device: torch.device) -> Weight:
    """Round a float [E, out, in] on `device`, a few matrices at a time."""

    def encode(piece: Tensor) -> Weight:
        piece = piece.to(device)
        if not piece.isfinite().all():
            raise InputError(f"{name} holds values that are not finite, so it cannot be quantized.")
        return quant_ref.quantize(piece, format, slot.parts)

    return joined(map(encode, stack.split(max(1, WORK_ELEMENTS // stack[0].numel()))), len(stack), device)


def quantize_model(model: nn.Module, format: str, fp8_activations: bool, device: torch.device | None) -> None:
    """Quantize in place, one weight at a time. Each is freed as its codes arrive on `device`, by default its own."""
    for name, slot in slots_to_round(model, format).items():
        values = getattr(slot.module, slot.attribute).detach()
        if not isinstance(values, QuantizedTensor):
            stack = values[None] if values.ndim == 2 else values.mT if slot.transposed else values
            slot.hold(rounded(name, slot, stack, format, device or values.device), fp8_activations)
