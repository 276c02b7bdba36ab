"""Find each parameter's tensors in a safetensors checkpoint, and read them as they are stored."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ..errors import InputError
from ..kernels.operands import Weight
from ..kernels.quant.quant_ref import E4M3, SCALE_BLOCKS, dequantize
from ..layers.experts import experts_modules
from ..layers.parameter_ref import ParameterRef
from ..layers.quantized_tensor import select_experts, stack_weights
from .schemes import PER_CHANNEL, Scheme

ALL_EXPERTS = slice(None)
QUANTIZED_TYPES = {"F8_E4M3", "U8", "I8"}
FLOAT_TYPES = {"BF16", "F16", "F32", "F64"}
PACKED_4BIT_SUFFIX = re.compile(r"(?<=\.weight)_packed$|(?<=_proj)_blocks$")
# Scales of activations and of the KV cache, which a weight-only load has no use for.
ACTIVATION_SCALE = re.compile(r"[._]((input|output|activation|prob|kv|[qkv])(_global)?_(scale|zero_point)|scale_ub)$")
ONE_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
# The names that an expert's projections have in checkpoints.
PROJECTIONS = {
    "gate_proj": "gate_proj",
    "w1": "gate_proj",
    "up_proj": "up_proj",
    "w3": "up_proj",
    "down_proj": "down_proj",
    "w2": "down_proj",
}
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class StoredTensor:
    """A stored tensor, and where it lies in its parameter. `expert` is None if it is all of the parameter.

    `part` is 0 for gate and 1 for up, where they are stored apart. `transposed` says that its last two dimensions are
    stored swapped. `native` is False where transformers would not find the tensor.
    """

    expert: int | None
    part: int
    key: str
    transposed: bool = False
    native: bool = True


# The stored tensors of each name in a model's state, or None where transformers does more than stack or transpose them.
StoredByName = dict[str, list[StoredTensor] | None]


class Layout(NamedTuple):
    """How a checkpoint maps onto a model. `unused` are the keys that belong to nothing in the model's state."""

    by_name: StoredByName
    unused: list[str]


class ShapeMismatch(NamedTuple):
    key: str
    stored: Sequence[int]
    expected: Sequence[int]


class Checkpoint:
    """The tensors of some safetensors files, by key. `key_mapping` is `from_pretrained`'s."""

    def __init__(self, paths: list[str], key_mapping: dict[str, str] | None = None) -> None:
        self.key_mapping = key_mapping
        self.files: dict[str, Any] = {}
        for path in paths:
            file = _open(Path(path))
            self.files |= dict.fromkeys(file.keys(), file)

    def dtype(self, key: str) -> str:
        return self.files[key].get_slice(key).get_dtype()

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.files[key].get_slice(key).get_shape())

    def tensor(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)

    def locate_parameters(self, model: PreTrainedModel) -> StoredByName:
        """Return the stored tensors of the model's parameters, without its buffers."""
        parameters = dict(model.named_parameters())
        return {name: tensors for name, tensors in self.locate(model).by_name.items() if name in parameters}

    def locate(self, model: PreTrainedModel) -> Layout:
        """Match each key with a name in the model's state.

        It follows transformers' own renaming, and also finds experts that are stored one by one in any family.
        """
        transforms = get_model_conversion_mapping(model, self.key_mapping)
        renamings = [transform for transform in transforms if isinstance(transform, core.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, core.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        state = model.state_dict()
        experts_by_path = dict(experts_modules(model))

        def rename(key: str, converters: list[core.WeightConverter]) -> tuple[str, str | None]:
            name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                return key, None
            return name, pattern

        def locate_expert(key: str) -> tuple[str, StoredTensor] | None:
            """Find the stacked parameter of one expert's projection, where transformers has no rule for it."""
            match = ONE_EXPERT.fullmatch(PACKED_4BIT_SUFFIX.sub("", key))
            if match is None or match["projection"] not in PROJECTIONS:
                return None
            down_proj, _ = rename(f"{match['experts']}.down_proj", [])
            path = down_proj.removesuffix(".down_proj")
            if path not in experts_by_path:
                return None
            experts = experts_by_path[path]
            projection = PROJECTIONS[match["projection"]]
            part = 0
            if experts.has_gate and experts.is_concatenated and projection != "down_proj":
                part = ["gate_proj", "up_proj"].index(projection)
                projection = "gate_up_proj"
            if f"{path}.{projection}" not in state:
                return None
            return f"{path}.{projection}", StoredTensor(int(match["index"]), part, key, native=False)

        found = defaultdict(list)
        rearranged = set()
        unused = []
        for key in self.files:
            name, pattern = rename(PACKED_4BIT_SUFFIX.sub("", key), converters)
            if name not in state:
                located = locate_expert(key)
                if located is None:
                    unused.append(key)
                else:
                    name, stored = located
                    found[name].append(stored)
                continue
            if pattern is None:
                found[name].append(StoredTensor(None, 0, key))
                continue
            converter = by_pattern[pattern]
            operations = [type(operation) for operation in converter.operations]
            is_stacked = name.rpartition(".")[0] in experts_by_path and state[name].ndim == 3
            if set(operations) - {core.Concatenate} == {core.MergeModulelist}:
                expert = int(re.findall(r"\.(\d+)\.", key)[-1])
                found[name].append(StoredTensor(expert, converter.source_patterns.index(pattern), key))
            elif operations == [core.Transpose] and is_stacked:
                # With `check_dims`, transformers transposes only a tensor that does not fit as it is.
                transposed = not converter.operations[0].check_dims or self.shape(key) != state[name].shape
                found[name].append(StoredTensor(None, 0, key, transposed))
            elif self.dtype(key) in QUANTIZED_TYPES:
                raise InputError(
                    f"{key} is quantized in a layout that transformers rearranges, which is not supported."
                )
            else:
                rearranged.update(_targets(name, converter, state))
        ordered = {name: sorted(tensors, key=_position) for name, tensors in found.items()}
        return Layout({**ordered, **dict.fromkeys(rearranged)}, unused)

    def shape_mismatches(self, model: PreTrainedModel, by_name: StoredByName) -> dict[str, ShapeMismatch]:
        """Return the weights whose float tensors have another shape than the model needs.

        A missing expert is refused. Quantized tensors are checked as they are read.
        """
        state = model.state_dict()
        experts_by_path = dict(experts_modules(model))
        mismatches = {}
        for name, tensors in by_name.items():
            if not tensors:
                continue
            expected = tuple(state[name].shape)
            if tensors[0].transposed:
                num_experts, rows, columns = expected
                expected = (num_experts, columns, rows)
            if tensors[-1].expert is not None:
                if name.rpartition(".")[0] not in experts_by_path:
                    continue
                ref = ParameterRef.of(model, name)
                _require_every_expert(name, ref, tensors)
                _, rows, columns = ref.stack_shape
                expected = (rows // ref.parts, columns)
            elif len(tensors) > 1:
                raise InputError(f"{name} is stored twice, as {tensors[0].key} and {tensors[1].key}.")
            for stored in tensors:
                if self.dtype(stored.key) in FLOAT_TYPES and self.shape(stored.key) != expected:
                    mismatches[name] = ShapeMismatch(stored.key, self.shape(stored.key), expected)
        return mismatches

    def scale_keys(self) -> set[str]:
        """Return the keys that only serve quantized tensors, and go when those are dequantized."""
        keys = {key for key in self.files if ACTIVATION_SCALE.search(key)}
        for key in self.files:
            if self.dtype(key) in QUANTIZED_TYPES:
                stem = PACKED_4BIT_SUFFIX.sub("", key)
                # Float formats are symmetric: a zero point that a tool leaves beside them is 0.
                keys |= {f"{stem}_{suffix}" for suffix in ("scale_2", "global_scale", "shape", "zero_point")}
                keys.add(self._scale_key(key))
        return keys & self.files.keys()

    def stored_format(self, key: str) -> str:
        """Return the format of a quantized tensor."""
        if self.dtype(key) == "F8_E4M3":
            return "fp8"
        scale_key = self._scale_key(key)
        return "nvfp4" if scale_key in self.files and self.dtype(scale_key) == "F8_E4M3" else "mxfp4"

    def dequantize(self, key: str, scheme: Scheme) -> Tensor:
        """Return the fp32 values of a quantized tensor that no parameter needs, as [out, in] or [E, out, in]."""
        shape = self.shape(key)
        if key.endswith("_blocks"):
            shape = (*shape[:-2], shape[-2] * shape[-1])
        if len(shape) not in (2, 3):
            raise InputError(f"{key} is quantized, and its shape {list(shape)} is not that of a matrix.")
        columns = shape[-1] if self.stored_format(key) == "fp8" else 2 * shape[-1]
        weight = self._read_with_scales(key, shape[:-2], shape[-2], columns, scheme)
        return torch.stack([dequantize(weight, index) for index in range(len(weight.data))]).view(*shape[:-1], columns)

    def is_quantized(self, tensors: list[StoredTensor]) -> bool:
        """Return whether a parameter's tensors are quantized. A mixture, or an unknown dtype, is refused."""
        quantized = [stored.key for stored in tensors if self.dtype(stored.key) in QUANTIZED_TYPES]
        others = [stored.key for stored in tensors if self.dtype(stored.key) not in QUANTIZED_TYPES]
        if quantized and others:
            raise InputError(
                f"{quantized[-1]} is quantized and {others[-1]} is not. A layer's experts need one format."
            )
        for key in others:
            if self.dtype(key) not in FLOAT_TYPES:
                raise InputError(f"{key} is stored as {self.dtype(key)}, which does not fit the checkpoint's scheme.")
        return bool(quantized)

    def read_floats(self, name: str, ref: ParameterRef, tensors: list[StoredTensor], experts: slice) -> Tensor:
        """Read a float parameter's `experts` to the host, as [E, out, in]. The file is mapped, so no other is read."""
        first = tensors[0]
        if first.expert is None:
            values = self.tensor(first.key)
            if first.transposed:
                values = values.mT
            _require_shape(first.key, values, ref.shape)
            return as_stack(values, ref)[experts]
        _, rows, columns = ref.stack_shape
        selected = _tensors_of_experts(name, ref, tensors, experts)
        matrices = [self._read_shaped(stored.key, (rows // ref.parts, columns)) for stored in selected]
        return torch.stack(matrices).view(-1, rows, columns)

    def read_quantized(
        self,
        name: str,
        ref: ParameterRef,
        tensors: list[StoredTensor],
        scheme: Scheme,
        device: torch.device,
        experts: slice,
    ) -> Weight:
        """Read a quantized parameter's `experts` to `device`, with the data and the scales as they are stored."""
        num_experts, rows, _ = ref.stack_shape
        count = len(range(num_experts)[experts])
        first = tensors[0]
        if first.expert is None:
            weight = select_experts(self.read_quantized_tensor(ref, first, scheme), experts)
            return _with_scales_per_part(first.key, stack_weights([weight], count, device), ref.parts)
        selected = _tensors_of_experts(name, ref, tensors, experts)
        weights = [self.read_quantized_tensor(ref, stored, scheme) for stored in selected]
        if len({(weight.format, weight.block) for weight in weights}) > 1:
            raise InputError(f"The experts of {name} are stored in different formats.")
        # An expert's gate and up are neighbors in the stack, so a view joins them.
        stack = stack_weights(weights, len(weights), device)
        assert stack.scale is not None
        return replace(
            stack,
            data=stack.data.view(count, rows, -1),
            scale=stack.scale.view(count, -1, stack.scale.shape[2]),
            global_scale=None if stack.global_scale is None else stack.global_scale.view(count, -1),
            parts=ref.parts,
        )

    def read_quantized_tensor(self, ref: ParameterRef, stored: StoredTensor, scheme: Scheme) -> Weight:
        """Read one quantized tensor: all of a parameter, or one projection of one expert."""
        num_experts, rows, columns = ref.stack_shape
        if stored.expert is not None:
            return self._read_with_scales(stored.key, (), rows // ref.parts, columns, scheme)
        # A per-channel scale would not show which dimension it runs along.
        blockwise = self.stored_format(stored.key) == "fp8" and PER_CHANNEL not in scheme.fp8_blocks
        if stored.transposed and not ref.transposed and blockwise:
            weight = self._read_with_scales(stored.key, (num_experts,), columns, rows, scheme)
            block_rows, block_columns = weight.block
            return replace(weight.map(lambda tensor: tensor.mT), block=(block_columns, block_rows))
        if (ref.transposed or stored.transposed) and not stored.key.endswith("_blocks"):
            raise InputError(f"{stored.key} is quantized with its inputs first, which is not supported.")
        batch_shape = (num_experts,) if len(ref.shape) == 3 else ()
        return self._read_with_scales(stored.key, batch_shape, rows, columns, scheme)

    def _scale_key(self, key: str) -> str:
        """Return the key of a quantized tensor's scale, or the usual ones if it has none."""
        stem = PACKED_4BIT_SUFFIX.sub("", key)
        usual = [f"{stem}_scales"] if key.endswith("_blocks") else [f"{stem}_scale_inv", f"{stem}_scale"]
        sibling = f"{stem.removesuffix('.weight')}.scale"
        return next((name for name in (*usual, sibling) if name in self.files), " or ".join(usual))

    def _read_with_scales(
        self, key: str, batch_shape: tuple[int, ...], rows: int, columns: int, scheme: Scheme
    ) -> Weight:
        """Read a quantized tensor whose logical shape is [*batch_shape, rows, columns], with its scales."""
        scale_key = self._scale_key(key)
        if scale_key not in self.files:
            raise InputError(f"The checkpoint has no {scale_key}, the scale of {key}.")
        format = self.stored_format(key)
        global_scale = None
        if format == "fp8":
            data = self._read_shaped(key, (*batch_shape, rows, columns))
            scale, block = self._read_fp8_scale(scale_key, batch_shape, rows, columns, scheme)
        else:
            block = SCALE_BLOCKS[format]
            groups = columns // block[1]
            # A byte holds two values. A `_blocks` tensor has a dimension for the 16 bytes of each scale group.
            row_shape = (groups, 16) if key.endswith("_blocks") else (columns // 2,)
            scale = self._read_fp4_scale(scale_key, (*batch_shape, rows, groups), format)
            data = self._read_shaped(key, (*batch_shape, rows, *row_shape))
            if format == "nvfp4":
                global_scale = self._read_global_scale(PACKED_4BIT_SUFFIX.sub("", key), batch_shape)
        count = batch_shape[0] if batch_shape else 1
        data = data.view(torch.uint8).view(count, rows, -1)
        return Weight(data, format, scale.view(count, *scale.shape[-2:]), global_scale, block)

    def _read_fp8_scale(
        self, key: str, batch_shape: tuple[int, ...], rows: int, columns: int, scheme: Scheme
    ) -> tuple[Tensor, tuple[int, int]]:
        """Return an FP8 weight's scales in fp32, and the block size of the scheme that their shape fits."""
        scale = self.tensor(key)
        if scale.dtype == torch.uint8:
            # A scale of one byte is an exponent, whichever dtype the file gives it.
            scale = scale.view(torch.float8_e8m0fnu)
        blocks_by_shape = {}
        for block in scheme.fp8_blocks:
            block_rows = block.rows or rows
            block_columns = block.columns or columns
            shape = (*batch_shape, math.ceil(rows / block_rows), math.ceil(columns / block_columns))
            blocks_by_shape[shape] = (block_rows, block_columns)
        for shape, block_size in blocks_by_shape.items():
            if _squeezed(shape) == _squeezed(scale.shape):
                return _require_finite(key, scale.float()).view(shape), block_size
        expected = " or ".join(str(list(shape)) for shape in blocks_by_shape) or "no FP8 weights"
        raise InputError(f"{key} has the shape {list(scale.shape)}, and the scheme asks for {expected}.")

    def _read_fp4_scale(self, key: str, shape: tuple[int, ...], format: str) -> Tensor:
        """Return a 4-bit weight's group scales, as bytes."""
        if self.dtype(key) not in ("F8_E4M3", "F8_E8M0", "U8"):
            raise InputError(f"{key} is stored as {self.dtype(key)}, and 4-bit weights need 8-bit scales.")
        scale = self._read_shaped(key, shape).view(torch.uint8)
        # In both types NaN is the largest byte, once E4M3's sign bit is cleared.
        largest = (scale & 0x7F).max().view(E4M3) if format == "nvfp4" else scale.max().view(torch.float8_e8m0fnu)
        _require_finite(key, largest.float())
        return scale

    def _read_global_scale(self, stem: str, batch_shape: tuple[int, ...]) -> Tensor:
        """Return NVFP4's per-tensor scale. ModelOpt stores the factor, and compressed-tensors its reciprocal."""
        for key, power in ((f"{stem}_scale_2", 1), (f"{stem}_global_scale", -1)):
            if key in self.files:
                scale = _require_finite(key, self.tensor(key).float())
                if _squeezed(scale.shape) != _squeezed(batch_shape):
                    raise InputError(f"{key} has the shape {list(scale.shape)}, and should be one value per matrix.")
                return _require_finite(key, scale**power).view(-1, 1)
        raise InputError(f"The checkpoint has no {stem}_scale_2 or {stem}_global_scale, the global scale of {stem}.")

    def _read_shaped(self, key: str, shape: tuple[int, ...]) -> Tensor:
        return _require_shape(key, self.tensor(key), shape)


def as_stack(values: Tensor, ref: ParameterRef) -> Tensor:
    """Return a view of one matrix, or of the stacked parameter `ref`, as [E, out, in]."""
    if values.ndim == 2:
        return values[None]
    return values.mT if ref.transposed else values


def _open(path: Path) -> Any:
    """Open a safetensors file, which checks its header against its length."""
    try:
        return safe_open(path, "pt")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from error


def _position(stored: StoredTensor) -> tuple[int, int]:
    """Return the expert and the part of a tensor. One that holds every expert comes first."""
    expert = -1 if stored.expert is None else stored.expert
    return expert, stored.part


def _targets(first: str, converter: core.WeightConverter, state: dict[str, Tensor]) -> list[str]:
    """Return every name that a conversion fills, given the first."""
    names = [first.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
    return [name for name in names if name in state]


def _require_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise InputError(f"{key} has the shape {list(tensor.shape)}, and the model's config asks for {list(shape)}.")
    return tensor


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _require_finite(key: str, scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise InputError(f"{key} holds a scale that is not finite.")
    return scale


def _require_every_expert(name: str, ref: ParameterRef, tensors: list[StoredTensor]) -> None:
    """Refuse unless `tensors` are each part of each expert, once."""
    expected = [(expert, part) for expert in range(ref.shape[0]) for part in range(ref.parts)]
    found = [_position(stored) for stored in tensors]
    if found != expected:
        expert, _ = min(set(found) ^ set(expected), default=found[0])
        raise InputError(f"The checkpoint's tensors for expert {expert} of {name} do not match the model's config.")


def _tensors_of_experts(
    name: str, ref: ParameterRef, tensors: list[StoredTensor], experts: slice
) -> list[StoredTensor]:
    """Return the tensors of some experts. All are checked, so that every rank refuses the same checkpoints."""
    _require_every_expert(name, ref, tensors)
    selected = range(ref.shape[0])[experts]
    return [stored for stored in tensors if stored.expert in selected]


def _with_scales_per_part(key: str, weight: Weight, parts: int) -> Weight:
    """Give gate and up, which were stored as one matrix, scales of their own."""
    assert weight.scale is not None
    _, rows, _ = weight.shape
    block_rows, _ = weight.block
    scale = weight.scale
    if block_rows >= rows:
        scale = scale.repeat(1, parts, 1)
    elif parts > 1 and (rows // parts) % block_rows:
        raise InputError(f"{key} has blocks that span both gate and up, which is not supported.")
    global_scale = None if weight.global_scale is None else weight.global_scale.repeat(1, parts)
    return replace(weight, scale=scale, global_scale=global_scale, parts=parts)
