"""Find each parameter's tensors in a safetensors checkpoint, and read them as they are stored."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ..kernels.codes import BLOCKS, E4M3
from ..kernels.operands import Weight
from ..messages import InputError
from .quantise import Slot, joined, some_of
from .schemes import Scheme

ALL = slice(None)
CODE_TYPES = {"F8_E4M3", "U8"}
FLOAT_TYPES = {"BF16", "F16", "F32", "F64"}
PACKED = re.compile(r"(?<=\.weight)_packed$|(?<=_proj)_blocks$")
# Scales of weights, which we read, and of activations and caches, which a weight-only load has no use for.
COMPANION = r"(_scale(_inv|_2|s)?|_zero_point|weight_shape|activation_scale)$"


@dataclass(frozen=True)
class Source:
    """A stored tensor, and where it lies in its parameter. `expert` is None if it is all of the parameter."""

    expert: int | None
    part: int
    key: str


class Checkpoint:
    def __init__(self, paths: list[str]) -> None:
        if not all(path.endswith(".safetensors") for path in paths):
            raise InputError("Quantised loading reads safetensors files. Load the model yourself, and pass the object.")
        self.files: dict[str, Any] = {}
        for path in paths:
            file = safe_open(path, "pt")
            self.files |= dict.fromkeys(file.keys(), file)

    def dtype(self, key: str) -> str:
        return self.files[key].get_slice(key).get_dtype()

    def tensor(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)

    def sources(self, model: Any) -> dict[str, list[Source] | None]:
        """By parameter name, following transformers' own renaming. None where it does more than join experts."""
        transforms, state = get_model_conversion_mapping(model), model.state_dict()
        renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        parameters, found, tangled = dict(model.named_parameters()), defaultdict(list), set()
        for key in self.files:
            plain = PACKED.sub("", key)
            name, pattern = core.rename_source_key(plain, renamings, converters, model.base_model_prefix, state)
            if name not in parameters:
                name, pattern = plain, None
            if name not in parameters:
                continue
            if pattern is None:
                found[name].append(Source(None, 0, key))
            elif {type(step) for step in by_pattern[pattern].operations} - {core.Concatenate} == {core.MergeModulelist}:
                expert = int(re.findall(r"\.(\d+)\.", key)[-1])
                found[name].append(Source(expert, by_pattern[pattern].source_patterns.index(pattern), key))
            elif self.dtype(key) in CODE_TYPES:
                raise InputError(
                    f"{key} is quantised in a layout that transformers rearranges, which is not supported."
                )
            else:
                tangled.add(name)
        ordered = {name: sorted(each, key=lambda s: (s.expert, s.part)) for name, each in found.items()}
        return {**ordered, **dict.fromkeys(tangled)}

    def is_quantised(self, sources: list[Source]) -> bool:
        kinds = {self.dtype(source.key) in CODE_TYPES: source.key for source in sources}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} is quantised and {kinds[False]} is not. A layer's experts need one format."
            )
        for key in (source.key for source in sources if False in kinds):
            if self.dtype(key) not in FLOAT_TYPES or self._scale_key(key) in self.files:
                raise InputError(f"{key} is stored as {self.dtype(key)}, which does not fit the checkpoint's scheme.")
        return True in kinds

    def floats(self, name: str, slot: Slot, sources: list[Source], own: slice = ALL) -> Tensor:
        """[E, out, in] for the experts in `own`, on the host. The file is mapped, so the others are not read."""
        if sources[0].expert is None:
            values = self._shaped(sources[0].key, slot.shape)
            return (values[None] if values.ndim == 2 else values.mT if slot.transposed else values)[own]
        _, rows, columns = slot.stack_shape
        pieces = [self._shaped(s.key, (rows // slot.parts, columns)) for s in _by_expert(name, slot, sources, own)]
        return torch.stack(pieces).view(-1, rows, columns)

    def codes(
        self, name: str, slot: Slot, sources: list[Source], scheme: Scheme, device: torch.device, own: slice = ALL
    ) -> Weight:
        count, rows = len(range(slot.stack_shape[0])[own]), slot.stack_shape[1]
        if sources[0].expert is None:
            whole = self.piece(slot, sources[0], scheme)
            return _in_parts(sources[0].key, joined([some_of(whole, own)], count, device), slot.parts)
        pieces = [self.piece(slot, source, scheme) for source in _by_expert(name, slot, sources, own)]
        if len({(piece.format, piece.block) for piece in pieces}) > 1:
            raise InputError(f"The experts of {name} are stored in different formats.")
        stack = joined(pieces, len(pieces), device)
        assert stack.scale is not None
        return replace(
            stack, data=stack.data.view(count, rows, -1), scale=stack.scale.view(count, -1, stack.scale.shape[2]),
            part_scale=None if stack.part_scale is None else stack.part_scale.view(count, -1), parts=slot.parts,
        )  # fmt: skip

    def piece(self, slot: Slot, source: Source, scheme: Scheme) -> Weight:
        """One quantised tensor: a whole parameter, or one expert's part of it."""
        count, rows, columns = slot.stack_shape
        if source.expert is not None:
            return self._matrices(source.key, (), rows // slot.parts, columns, scheme)
        if slot.transposed and not source.key.endswith("_blocks"):
            raise InputError(f"{source.key} is quantised with its inputs first, which is not supported.")
        return self._matrices(source.key, (count,) if len(slot.shape) == 3 else (), rows, columns, scheme)

    def _scale_key(self, key: str) -> str:
        stem = PACKED.sub("", key)
        names = [f"{stem}_scales"] if key.endswith("_blocks") else [f"{stem}_scale_inv", f"{stem}_scale"]
        return next((name for name in names if name in self.files), " or ".join(names))

    def _matrices(self, key: str, lead: tuple[int, ...], rows: int, columns: int, scheme: Scheme) -> Weight:
        """One stored tensor of [*lead, rows, columns] codes, with its scales."""
        scale_key, overall = self._scale_key(key), None
        if scale_key not in self.files:
            raise InputError(f"The checkpoint has no {scale_key}, the scale of {key}.")
        if self.dtype(key) == "F8_E4M3":
            format, data, scale = "fp8", self._shaped(key, (*lead, rows, columns)), self.tensor(scale_key).float()
            blocks = [(high or rows, wide or columns) for high, wide in scheme.fp8_blocks]
            grids = {(*lead, -(-rows // high), -(-columns // wide)): (high, wide) for high, wide in blocks}
            grid = next((grid for grid in grids if _sides(grid) == _sides(scale.shape)), None)
            if grid is None:
                wanted = " or ".join(str(list(grid)) for grid in grids) or "no FP8 weights"
                raise InputError(f"{scale_key} has the shape {list(scale.shape)}, and the scheme asks for {wanted}.")
            scale, block = _finite(scale_key, scale).view(grid), grids[grid]
        else:
            format = "nvfp4" if self.dtype(scale_key) == "F8_E4M3" else "mxfp4"
            block = BLOCKS[format]
            if self.dtype(scale_key) not in ("F8_E4M3", "F8_E8M0", "U8"):
                raise InputError(
                    f"{scale_key} is stored as {self.dtype(scale_key)}, and 4-bit codes need 8-bit scales."
                )
            groups = columns // block[1]
            data = self._shaped(key, (*lead, rows, *((groups, 16) if key.endswith("_blocks") else (columns // 2,))))
            scale = self._shaped(scale_key, (*lead, rows, groups)).view(torch.uint8)
            largest = (scale & 127 if format == "nvfp4" else scale).max()
            _finite(scale_key, largest.view(E4M3 if format == "nvfp4" else torch.float8_e8m0fnu).float())
            overall = self._global_scale(PACKED.sub("", key), lead) if format == "nvfp4" else None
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
        tensor = self.tensor(key)
        if tensor.shape != shape:
            raise InputError(
                f"{key} has the shape {list(tensor.shape)}, and the model's config asks for {list(shape)}."
            )
        return tensor


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def _finite(key: str, scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise InputError(f"{key} holds a scale that is not finite.")
    return scale


def _by_expert(name: str, slot: Slot, sources: list[Source], own: slice) -> list[Source]:
    """The sources of the experts in `own`, once every expert is known to have its own."""
    wanted = [(expert, part) for expert in range(slot.shape[0]) for part in range(slot.parts)]
    found = [(source.expert, source.part) for source in sources]
    if found != wanted:
        expert = min(set(found) ^ set(wanted), default=found[0])[0]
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
    overall = None if weight.part_scale is None else weight.part_scale.repeat(1, parts)
    return replace(weight, scale=scale, part_scale=overall, parts=parts)
