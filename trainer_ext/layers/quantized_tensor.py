"""A quantized weight that looks, to transformers and PEFT, like the float parameter it stands for."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.operands import Weight
from ..kernels.quant import quant_ref

aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """Has the logical shape and compute dtype, and holds only codes and scales.

    PEFT so builds adapters of the right width and precision. It can be moved, copied and detached. Any
    arithmetic on it is refused: the kernels read `stored`.
    """

    stored: Weight
    codes: Tensor
    scale: Tensor | None
    global_scale: Tensor | None
    fp8_activations: bool

    @staticmethod
    def __new__(cls: Any, stored: Weight, shape: torch.Size, dtype: torch.dtype, fp8_activations: bool) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=stored.data.device, requires_grad=False)

    def __init__(self, stored: Weight, shape: torch.Size, dtype: torch.dtype, fp8_activations: bool) -> None:
        self.fp8_activations = fp8_activations
        self.hold(stored)

    def hold(self, stored: Weight) -> None:
        self.stored, self.codes, self.scale, self.global_scale = stored, stored.data, stored.scale, stored.global_scale

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.stored.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["codes", "scale"] + ["global_scale"] * (self.global_scale is not None)
        return names, (self.stored.format, self.stored.block, self.stored.parts, self.dtype, self.fp8_activations)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: Any, shape: torch.Size, stride: Any) -> "QuantizedTensor":
        format, block, parts, dtype, fp8_activations = meta
        stored = Weight(inner["codes"], format, inner["scale"], inner.get("global_scale"), block, parts)
        return QuantizedTensor(stored, shape, dtype, fp8_activations)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default):
            source, options = args[0], kwargs or {}
            device, copy = options.get("device") or source.device, func is aten.clone.default
            moved = source.stored.map(lambda tensor: tensor.to(device, copy=copy))
            dtype = options.get("dtype") or source.dtype
            return cls(moved, source.shape, dtype, source.fp8_activations)
        raise InputError(
            f"Quantized weights are frozen and only our kernels read them, so {func} is refused. An adapter cannot be"
            " merged into them, since rounding would erase it: load it on the bf16 checkpoint and merge there."
        )


def stored_weight(parameter: Tensor, transposed: bool = False) -> Weight:
    """A weight of [out, in], [E, out, in] or, if `transposed`, [E, in, out], as the kernels take it."""
    if isinstance(parameter, QuantizedTensor):
        return parameter.stored
    return Weight(parameter[None] if parameter.ndim == 2 else parameter.mT if transposed else parameter)


def dequantize(parameter: QuantizedTensor, transposed: bool = False) -> Tensor:
    """Return the float weight that a quantized one stands for. `transposed` is as for `stored_weight`."""
    stored = parameter.stored
    stack = torch.stack([quant_ref.dequantize(stored, index).to(parameter.dtype) for index in range(len(stored.data))])
    return (stack.mT if transposed else stack).reshape(parameter.shape).contiguous()


def rounds_activations(parameter: Tensor) -> bool:
    return isinstance(parameter, QuantizedTensor) and parameter.fp8_activations


def format_of(model: nn.Module) -> str:
    """The format of the model's quantized weights, or bf16 for any float model."""
    formats = {p.stored.format for p in model.parameters() if isinstance(p, QuantizedTensor)}
    return max(formats, default="bf16")


def select_experts(weight: Weight, own: slice) -> Weight:
    return weight.map(lambda tensor: tensor[own])


def stack_weights(weights: Iterable[Weight], count: int, device: torch.device) -> Weight:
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
