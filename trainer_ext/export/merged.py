"""A full checkpoint with the adapter added, in the base's own tensor names, holding one shard at a time."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..kernels.codes import decode
from ..layers.lora import ParamWrapper
from ..loading.adapters import SavedAdapter
from ..loading.checkpoint import CODE_TYPES, COMPANION, PACKED, Checkpoint
from ..loading.checkpoint import Source as Stored
from ..loading.quantise import Slot
from ..loading.source import Source
from ..messages import InputError, logger
from .adapted import attach_for_export, lora_layers, replaced_weights

SHARD_BYTES = 2 * 2**30
INDEX = "model.safetensors.index.json"
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*")
TOKENIZER = re.compile(r"tokeniz|chat_template|vocab|merges|special_tokens|added_tokens|processor")


def write_merged(source: Source, saved: SavedAdapter, folder: Path) -> None:
    base, model = _base_folder(source), source.skeleton()
    try:
        files = (
            json.loads((base / INDEX).read_bytes())["weight_map"].values()
            if (base / INDEX).exists()
            else ["model.safetensors"]
        )
        checkpoint = Checkpoint([str(base / name) for name in sorted(set(files))])
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"The safetensors weights of {source.name} cannot be read: {error}") from error
    merge = _Merge(source, checkpoint, model, saved)
    _write_shards(merge.tensors(), folder)

    # The adapter's folder has the tokenizer that it was trained with.
    trained = [path for path in Path(saved.name).glob("*") if path.is_file() and TOKENIZER.search(path.name)]
    for path in [*(path for pattern in SMALL_FILES for path in base.glob(pattern)), *trained]:
        if not path.name.endswith((".index.json", "quant_config.json")):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((base / "config.json").read_bytes())
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
        if merge.untied:
            part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _base_folder(source: Source) -> Path:
    if Path(source.name).is_dir():
        return Path(source.name)
    wanted = [*SMALL_FILES, "model*.safetensors"]
    return Path(
        snapshot_download(
            source.name, revision=source.options.get("revision"), allow_patterns=wanted, ignore_patterns="*/*"
        )
    )


class _Merge:
    def __init__(self, source: Source, checkpoint: Checkpoint, model: Any, saved: SavedAdapter) -> None:
        self.scheme, self.checkpoint = source.scheme, checkpoint
        self.places, parameters = checkpoint.sources(model), dict(model.named_parameters(remove_duplicate=False))
        self.slots = {name: Slot.of(model, name) for name in parameters}
        tied = [name for name, parameter in parameters.items() if parameter is model.get_input_embeddings().weight]
        attach_for_export(model, saved)
        self.layers, self.replaced = dict(lora_layers(model)), replaced_weights(model)
        changed = self.layers.keys() | self.replaced.keys()
        # Where the head and the embedding no longer agree, each needs a tensor.
        self.untied = {name: tied[0] for name in tied[1:]} if changed & set(tied) else {}
        for name in changed:
            if not self.places.get(self.untied.get(name, name)):
                raise InputError(f"The adapter changes {name}, which was not found as it is in {source.name}.")
        if self.scheme:
            logger.warning(
                "The %s base is merged into %s: quantising again can erase the adapter.",
                self.scheme.format,
                model.dtype,
            )

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        owners = {stored.key: (name, stored) for name, sources in self.places.items() for stored in sources or ()}
        for key in tqdm(sorted(self.checkpoint.files), "Merging", unit="tensor", leave=False, delay=2):
            if key in owners:
                yield PACKED.sub("", key), self._merged(*owners[key])
            elif key not in self.untied and not (self.scheme and self._only_for_codes(key)):
                yield key, self.checkpoint.tensor(key)
        for name, twin in self.untied.items():
            yield name, self._merged(name, (self.places[twin] or [])[0]).clone()

    def _only_for_codes(self, key: str) -> bool:
        if re.search(COMPANION, key):
            return True
        if self.checkpoint.dtype(key) in CODE_TYPES:
            logger.debug("%s is quantised and the model does not use it, so it is left out.", key)
        return self.checkpoint.dtype(key) in CODE_TYPES

    def _merged(self, name: str, stored: Stored) -> Tensor:
        slot, layer = self.slots[name], self.layers.get(name)
        if self.scheme and self.checkpoint.dtype(stored.key) in CODE_TYPES:
            codes = self.checkpoint.piece(slot, stored, self.scheme)
            stack = torch.stack([decode(codes, index).to(slot.dtype) for index in range(len(codes.data))])
            weight = (
                stack[0] if stored.expert is not None else (stack.mT if slot.transposed else stack).reshape(slot.shape)
            )
        else:
            weight = self.checkpoint.tensor(stored.key)
        if name in self.replaced:
            return self.replaced[name].to(weight.dtype)
        if layer is None:
            return weight
        return (
            _with_expert_adapter(weight, layer, slot, stored)
            if isinstance(layer, ParamWrapper)
            else _with_dense_adapter(weight, layer, slot)
        )


def _with_expert_adapter(weight: Tensor, layer: Any, slot: Slot, stored: Stored) -> Tensor:
    a, b, scale = layer.factors()
    result = weight.clone()
    if stored.expert is not None:
        part = b[stored.expert].chunk(slot.parts, 1)[stored.part]
        return result.copy_(weight.float().addmm(part.T, a[stored.expert], alpha=scale))
    for expert, matrix in enumerate(result.mT if slot.transposed else result):
        matrix.copy_(matrix.float().addmm(b[expert].T, a[expert], alpha=scale))
    return result


def _with_dense_adapter(weight: Tensor, layer: Any, slot: Slot) -> Tensor:
    """PEFT's own merge, in fp32, which knows DoRA and embeddings too."""
    base = layer.get_base_layer()
    empty = getattr(base, slot.attribute)
    setattr(base, slot.attribute, nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
    layer.merge()
    result = getattr(base, slot.attribute).to(weight.dtype)
    setattr(base, slot.attribute, empty)
    return result


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    total = held = number = 0

    def flush() -> None:
        name = f"model-{number + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for key, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held, number = 0, number + 1
        shard[key], held, total = tensor.detach().contiguous(), held + tensor.nbytes, total + tensor.nbytes
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=1), encoding="utf-8")
