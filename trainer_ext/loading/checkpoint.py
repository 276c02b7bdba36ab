"""Find each parameter's tensors in a safetensors checkpoint, and read them as they are stored."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from .schemes import CHANNEL, Scheme

ALL = slice(None)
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

    `transposed` says that its last two sides are stored the other way round. `native` is False where transformers
    would not find the tensor.
    """

    expert: int | None
    part: int
    key: str
    transposed: bool = False
    native: bool = True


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

    def sources(self, model: PreTrainedModel) -> dict[str, list[StoredTensor] | None]:
        """Return what `locate` finds for the model's parameters."""
        parameters = dict(model.named_parameters())
        return {name: sources for name, sources in self.locate(model)[0].items() if name in parameters}

    def locate(self, model: PreTrainedModel) -> tuple[dict[str, list[StoredTensor] | None], list[str]]:
        """Return the stored tensors of each name in the model's state, and the keys that belong to none.

        It follows transformers' own renaming, and also finds experts that are stored one by one in any family. A name
        has None where transformers does more than join or transpose experts.
        """
        transforms = get_model_conversion_mapping(model, self.key_mapping)
        renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state = model.state_dict()
        stacks = dict(experts_modules(model))

        def rename(key: str, converters: list[core.WeightConverter]) -> tuple[str, str | None]:
            name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            return (key, None) if name not in state and key in state else (name, pattern)

        def one_expert(key: str) -> tuple[str, StoredTensor] | None:
            parts = ONE_EXPERT.fullmatch(PACKED_4BIT_SUFFIX.sub("", key))
            if parts is None or parts["projection"] not in PROJECTIONS:
                return None
            path = rename(f"{parts['experts']}.down_proj", [])[0].removesuffix(".down_proj")
            projection = PROJECTIONS[parts["projection"]]
            stack = stacks.get(path)
            part = 0
            if stack is not None and stack.has_gate and stack.is_concatenated and projection != "down_proj":
                part = ["gate_proj", "up_proj"].index(projection)
                projection = "gate_up_proj"
            if stack is None or f"{path}.{projection}" not in state:
                return None
            return f"{path}.{projection}", StoredTensor(int(parts["index"]), part, key, native=False)

        found = defaultdict(list)
        rearranged = set()
        unused = []
        for key in self.files:
            name, pattern = rename(PACKED_4BIT_SUFFIX.sub("", key), converters)
            steps = [] if pattern is None else [type(step) for step in by_pattern[pattern].operations]
            if name not in state:
                if place := one_expert(key):
                    found[place[0]].append(place[1])
                else:
                    unused.append(key)
            elif pattern is None:
                found[name].append(StoredTensor(None, 0, key))
            elif set(steps) - {core.Concatenate} == {core.MergeModulelist}:
                expert = int(re.findall(r"\.(\d+)\.", key)[-1])
                found[name].append(StoredTensor(expert, by_pattern[pattern].source_patterns.index(pattern), key))
            elif steps == [core.Transpose] and name.rpartition(".")[0] in stacks and state[name].ndim == 3:
                optional = by_pattern[pattern].operations[0].check_dims
                found[name].append(StoredTensor(None, 0, key, not optional or self.shape(key) != state[name].shape))
            elif self.dtype(key) in QUANTIZED_TYPES:
                raise InputError(
                    f"{key} is quantized in a layout that transformers rearranges, which is not supported."
                )
            else:
                rearranged.update(_targets(name, by_pattern[pattern], state))
        ordered = {name: sorted(each, key=_place) for name, each in found.items()}
        return {**ordered, **dict.fromkeys(rearranged)}, unused

    def misshapen(
        self, model: PreTrainedModel, found: dict[str, list[StoredTensor] | None]
    ) -> dict[str, tuple[str, Iterable[int], Iterable[int]]]:
        """Return, by name, a float tensor's key, its shape and another that the model needs.

        `found` comes from `locate`. A missing expert is refused. Quantized tensors are checked as they are read.
        """
        state = model.state_dict()
        stacks = dict(experts_modules(model))
        wrong: dict[str, tuple[str, Iterable[int], Iterable[int]]] = {}
        for name, sources in found.items():
            if not sources:
                continue
            wanted = tuple(state[name].shape)
            if sources[0].transposed:
                wanted = (wanted[0], wanted[2], wanted[1])
            if sources[-1].expert is not None:
                if name.rpartition(".")[0] not in stacks:
                    continue
                slot = ParameterRef.of(model, name)
                _by_expert(name, slot, sources, ALL)
                wanted = (slot.stack_shape[1] // slot.parts, slot.stack_shape[2])
            elif len(sources) > 1:
                raise InputError(f"{name} is stored twice, as {sources[0].key} and {sources[1].key}.")
            for source in sources:
                if self.dtype(source.key) in FLOAT_TYPES and self.shape(source.key) != wanted:
                    wrong[name] = (source.key, self.shape(source.key), wanted)
        return wrong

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
        weight = self._matrices(key, shape[:-2], shape[-2], columns, scheme)
        return torch.stack([dequantize(weight, index) for index in range(len(weight.data))]).view(*shape[:-1], columns)

    def is_quantized(self, sources: list[StoredTensor]) -> bool:
        kinds = {self.dtype(source.key) in QUANTIZED_TYPES: source.key for source in sources}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} is quantized and {kinds[False]} is not. A layer's experts need one format."
            )
        for key in (source.key for source in sources if False in kinds):
            if self.dtype(key) not in FLOAT_TYPES:
                raise InputError(f"{key} is stored as {self.dtype(key)}, which does not fit the checkpoint's scheme.")
        return True in kinds

    def floats(self, name: str, slot: ParameterRef, sources: list[StoredTensor], own: slice = ALL) -> Tensor:
        """[E, out, in] for the experts in `own`, on the host. The file is mapped, so the others are not read."""
        if sources[0].expert is None:
            values = self.tensor(sources[0].key)
            values = values.mT if sources[0].transposed else values
            _require_shape(sources[0].key, values, slot.shape)
            return (values[None] if values.ndim == 2 else values.mT if slot.transposed else values)[own]
        _, rows, columns = slot.stack_shape
        pieces = [self._shaped(s.key, (rows // slot.parts, columns)) for s in _by_expert(name, slot, sources, own)]
        return torch.stack(pieces).view(-1, rows, columns)

    def codes(
        self,
        name: str,
        slot: ParameterRef,
        sources: list[StoredTensor],
        scheme: Scheme,
        device: torch.device,
        own: slice = ALL,
    ) -> Weight:
        count, rows = len(range(slot.stack_shape[0])[own]), slot.stack_shape[1]
        if sources[0].expert is None:
            whole = self.piece(slot, sources[0], scheme)
            return _in_parts(sources[0].key, stack_weights([select_experts(whole, own)], count, device), slot.parts)
        pieces = [self.piece(slot, source, scheme) for source in _by_expert(name, slot, sources, own)]
        if len({(piece.format, piece.block) for piece in pieces}) > 1:
            raise InputError(f"The experts of {name} are stored in different formats.")
        stack = stack_weights(pieces, len(pieces), device)
        assert stack.scale is not None
        return replace(
            stack, data=stack.data.view(count, rows, -1), scale=stack.scale.view(count, -1, stack.scale.shape[2]),
            global_scale=None if stack.global_scale is None else stack.global_scale.view(count, -1), parts=slot.parts,
        )  # fmt: skip

    def piece(self, slot: ParameterRef, source: StoredTensor, scheme: Scheme) -> Weight:
        """One quantized tensor: a whole parameter, or one expert's part of it."""
        count, rows, columns = slot.stack_shape
        if source.expert is not None:
            return self._matrices(source.key, (), rows // slot.parts, columns, scheme)
        # A scale for each channel would not show which side it runs along.
        blockwise = self.stored_format(source.key) == "fp8" and CHANNEL not in scheme.fp8_blocks
        if source.transposed and not slot.transposed and blockwise:
            weight = self._matrices(source.key, (count,), columns, rows, scheme)
            return replace(weight.map(lambda tensor: tensor.mT), block=(weight.block[1], weight.block[0]))
        if (slot.transposed or source.transposed) and not source.key.endswith("_blocks"):
            raise InputError(f"{source.key} is quantized with its inputs first, which is not supported.")
        return self._matrices(source.key, (count,) if len(slot.shape) == 3 else (), rows, columns, scheme)

    def _scale_key(self, key: str) -> str:
        """Return the key of a quantized tensor's scale, or the usual ones if it has none."""
        stem = PACKED_4BIT_SUFFIX.sub("", key)
        usual = [f"{stem}_scales"] if key.endswith("_blocks") else [f"{stem}_scale_inv", f"{stem}_scale"]
        beside = f"{stem.removesuffix('.weight')}.scale"
        return next((name for name in (*usual, beside) if name in self.files), " or ".join(usual))

    def _matrices(self, key: str, lead: tuple[int, ...], rows: int, columns: int, scheme: Scheme) -> Weight:
        """One stored tensor of [*lead, rows, columns] codes, with its scales."""
        scale_key, overall = self._scale_key(key), None
        if scale_key not in self.files:
            raise InputError(f"The checkpoint has no {scale_key}, the scale of {key}.")
        format = self.stored_format(key)
        if format == "fp8":
            data = self._shaped(key, (*lead, rows, columns))
            scale = self.tensor(scale_key)
            # A scale of one byte is an exponent, whichever type the file gives it.
            scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
            blocks = [(high or rows, wide or columns) for high, wide in scheme.fp8_blocks]
            grids = {(*lead, -(-rows // high), -(-columns // wide)): (high, wide) for high, wide in blocks}
            grid = next((grid for grid in grids if _sides(grid) == _sides(scale.shape)), None)
            if grid is None:
                wanted = " or ".join(str(list(grid)) for grid in grids) or "no FP8 weights"
                raise InputError(f"{scale_key} has the shape {list(scale.shape)}, and the scheme asks for {wanted}.")
            scale, block = _finite(scale_key, scale).view(grid), grids[grid]
        else:
            block = SCALE_BLOCKS[format]
            if self.dtype(scale_key) not in ("F8_E4M3", "F8_E8M0", "U8"):
                raise InputError(
                    f"{scale_key} is stored as {self.dtype(scale_key)}, and 4-bit codes need 8-bit scales."
                )
            groups = columns // block[1]
            data = self._shaped(key, (*lead, rows, *((groups, 16) if key.endswith("_blocks") else (columns // 2,))))
            scale = self._shaped(scale_key, (*lead, rows, groups)).view(torch.uint8)
            largest = (scale & 127 if format == "nvfp4" else scale).max()
            _finite(scale_key, largest.view(E4M3 if format == "nvfp4" else torch.float8_e8m0fnu).float())
            overall = self._global_scale(PACKED_4BIT_SUFFIX.sub("", key), lead) if format == "nvfp4" else None
        count = lead[0] if lead else 1
        return Weight(
            data.view(torch.uint8).view(count, rows, -1), format, scale.view(count, *scale.shape[-2:]), overall, block
        )

    def _global_scale(self, stem: str, lead: tuple[int, ...]) -> Tensor:
        """ModelOpt stores the factor, and compressed-tensors its reciprocal."""
        for key, power in ((f"{stem}_scale_2", 1), (f"{stem}_global_scale", -1)):
            if key in self.files:
                scale = _finite(key, self.tensor(key).float())
                if _sides(scale.shape) != _sides(lead):
                    raise InputError(f"{key} has the shape {list(scale.shape)}, and should be one value per matrix.")
                return _finite(key, scale**power).view(-1, 1)
        raise InputError(f"The checkpoint has no {stem}_scale_2 or {stem}_global_scale, the global scale of {stem}.")

    def _shaped(self, key: str, shape: tuple[int, ...]) -> Tensor:
        return _require_shape(key, self.tensor(key), shape)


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


def _place(source: StoredTensor) -> tuple[int, int]:
    return -1 if source.expert is None else source.expert, source.part


def _targets(first: str, converter: core.WeightConverter, state: dict[str, Tensor]) -> list[str]:
    """Return every name that a conversion fills, given the first."""
    names = [first.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
    return [name for name in names if name in state]


def _require_shape(key: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise InputError(f"{key} has the shape {list(tensor.shape)}, and the model's config asks for {list(shape)}.")
    return tensor


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def _finite(key: str, scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise InputError(f"{key} holds a scale that is not finite.")
    return scale


def _by_expert(name: str, slot: ParameterRef, sources: list[StoredTensor], own: slice) -> list[StoredTensor]:
    """The sources of the experts in `own`, once every expert is known to have its own."""
    wanted = [(expert, part) for expert in range(slot.shape[0]) for part in range(slot.parts)]
    found = [(source.expert, source.part) for source in sources]
    if found != wanted:
        expert = min(set(map(_place, sources)) ^ set(wanted), default=found[0])[0]
        raise InputError(f"The checkpoint's tensors for expert {expert} of {name} do not match the model's config.")
    return [source for source in sources if source.expert in range(slot.shape[0])[own]]


def _in_parts(key: str, weight: Weight, parts: int) -> Weight:
    """Gate and up stored as one matrix, as a weight with separate scales for each."""
    assert weight.scale is not None
    rows, scale = weight.shape[1] // parts, weight.scale
    if weight.block[0] >= weight.shape[1]:
        scale = scale.repeat(1, parts, 1)
    elif parts > 1 and rows % weight.block[0]:
        raise InputError(f"{key} has blocks that span both gate and up, which is not supported.")
    overall = None if weight.global_scale is None else weight.global_scale.repeat(1, parts)
    return replace(weight, scale=scale, global_scale=overall, parts=parts)
