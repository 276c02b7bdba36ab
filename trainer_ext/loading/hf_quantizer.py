"""Our entry in transformers' quantizer registry: it takes over the weights that are quantized, divided or sharded."""

import re
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import InputError
from ..kernels.operands import Weight
from ..layers.parameter_ref import ParameterRef
from ..log import log_once
from ..parallel.fsdp_shard import DEFERRED_READS, fsdp_units
from .checkpoint import ALL, Checkpoint, StoredTensor
from .quantize import kernel_weights, quantize_model, rounded, slots_to_round
from .schemes import Scheme

METHOD = "trainer_ext"


class Quantization(QuantizationConfigMixin):
    """`weight_format` is what the model will hold. `stored` is the checkpoint's scheme, or None for floats.

    `own` gives, by module name, the experts to read where they are divided. With `layers_later`, the decoder
    layers' matrices get a shape and no values, and the functions that read them are left on the model.
    """

    def __init__(
        self, weight_format: str, fp8_activations: bool, stored: Scheme | None = None,
        own: dict[str, slice] | None = None, layers_later: bool = False, **_: Any,
    ) -> None:  # fmt: skip
        self.quant_method, self.weight_format = METHOD, weight_format
        self.fp8_activations, self.stored, self.own = fp8_activations, stored, own or {}
        self.layers_later = layers_later
        self.key_mapping: dict[str, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("quant_method", "weight_format", "fp8_activations")}


def is_needed(settings: Quantization, checkpoint: Checkpoint | None, meta_model: PreTrainedModel) -> bool:
    """Whether any weight must be read by us, and not by transformers."""
    if settings.stored or settings.weight_format != "bf16" or settings.own or settings.layers_later:
        return True
    found = checkpoint.sources(meta_model) if checkpoint else {}
    return any(sources and not sources[0].native for sources in found.values())


def held_formats(settings: Quantization, checkpoint: Checkpoint, meta_model: PreTrainedModel) -> dict[str, str]:
    """Return the format of each weight that the loaded model will hold quantized."""
    if settings.weight_format == "bf16":
        return {}
    if not settings.stored:
        return dict.fromkeys(slots_to_round(meta_model, settings.weight_format), settings.weight_format)
    kept = set(kernel_weights(meta_model))
    return {
        name: checkpoint.stored_format(sources[0].key)
        for name, sources in checkpoint.sources(meta_model).items()
        if name in kept and sources and checkpoint.is_quantized(sources)
    }


class Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        log_once("A quantized model is not saved whole. Save its adapter, and use `trainer-ext export` to merge it.")
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        wanted = self.quantization_config
        self.checkpoint = Checkpoint(checkpoint_files, wanted.key_mapping)
        found = {name: sources for name, sources in self.checkpoint.sources(model).items() if sources}
        if wanted.stored:
            names = [name for name, sources in found.items() if self.checkpoint.is_quantized(sources)]
        elif wanted.weight_format != "bf16":
            names = [name for name in slots_to_round(model, wanted.weight_format) if name in found]
        else:
            names = []
        divided = [name for name in kernel_weights(model) if name.rpartition(".")[0] in wanted.own and name in found]
        self.later = _in_layers(model, set(found)) if wanted.layers_later else set()
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}.intersection(names)
        if tied:
            raise InputError(f"{min(tied)} is quantized and tied to another weight, which is not supported.")
        one_by_one = [name for name, sources in found.items() if not sources[0].native]
        self.floats = {*divided, *self.later, *one_by_one} - set(names)
        names += sorted(self.floats)
        self.kept = set(kernel_weights(model)) if wanted.weight_format != "bf16" else set()
        self.plan = {name: (ParameterRef.of(model, name), found[name]) for name in names}
        self.orders = {slot.module: list(slot.module._parameters) for slot, _sources in self.plan.values()}
        for slot, _sources in self.plan.values():
            # No longer a parameter, so transformers neither loads nor allocates it.
            delattr(slot.module, slot.attribute)
            setattr(slot.module, slot.attribute, torch.empty(slot.shape, dtype=slot.dtype, device="meta"))
        # `check_checkpoint` has accounted for every stored tensor. transformers would list ours as unexpected.
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {".*"}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        wanted, checkpoint = self.quantization_config, self.__dict__.pop("checkpoint")
        model._keys_to_ignore_on_load_unexpected = self.ignored
        for name, (slot, sources) in self.__dict__.pop("plan").items():
            device = _device_near(model, name)
            read = partial(self._read, checkpoint, name, slot, sources, device)
            if name in self.later:
                slot.hold(Weight(torch.empty(0, device=device), wanted.weight_format), False)
                vars(model).setdefault(DEFERRED_READS, []).append((slot.module, read))
            else:
                read()
        # PEFT names a module's adapters by the order of its parameters.
        for module, order in self.__dict__.pop("orders").items():
            module._parameters = {name: module._parameters[name] for name in order}
        if not self.kept:
            self.remove_quantization_config(model)
        elif not wanted.stored:
            quantize_model(model, wanted.weight_format, wanted.fp8_activations, device=None)

    def _read(
        self, checkpoint: Checkpoint, name: str, slot: ParameterRef, sources: list[StoredTensor], device: torch.device
    ) -> None:
        wanted = self.quantization_config
        own = wanted.own.get(name.rpartition(".")[0], ALL)
        part = slot if own == ALL else slot.part(own)
        if name in self.floats:
            part.set_floats(checkpoint.floats(name, slot, sources, own).to(device, slot.dtype, copy=True))
        elif not wanted.stored:
            values = checkpoint.floats(name, slot, sources, own)
            part.hold(rounded(name, slot, values, wanted.weight_format, device), wanted.fp8_activations)
        elif name in self.kept:
            part.hold(checkpoint.codes(name, slot, sources, wanted.stored, device, own), wanted.fp8_activations)
        else:
            part.set_dequantized(checkpoint.codes(name, slot, sources, wanted.stored, device, own))
            if self.kept:
                pattern = re.sub(r"\d+", "*", name)
                log_once(f"{pattern} is decoded to {slot.dtype}: the model reads it outside our kernels.")
        if name in self.later:  # PEFT has frozen the others by now.
            slot.module.get_parameter(slot.attribute).requires_grad_(False)


def _in_layers(model: Any, readable: set[str]) -> set[str]:
    """The weights that can wait until their layer is sharded."""
    inside = {weight for layer in fsdp_units(model) for weight in layer.parameters()}
    names = readable & {name for name in kernel_weights(model) if model.get_parameter(name) in inside}
    others = (name for name, weight in model.named_parameters() if weight in inside and name not in names)
    if name := next((name for name in others if "experts" in name and model.get_parameter(name).ndim == 3), None):
        log_once(f"Every process reads all the experts before FSDP shards them: transformers rearranges {name}.")
    return names


def _device_near(model: Any, name: str) -> torch.device:
    while (parameter := next(model.get_submodule(name := name.rpartition(".")[0]).parameters(), None)) is None:
        pass
    return parameter.device


@cache
def register() -> None:
    register_quantization_config(METHOD)(Quantization)
    register_quantizer(METHOD)(Quantizer)


def mark_quantized(model: Any, settings: Quantization) -> None:
    """What `from_pretrained` records, for a model that was quantized in memory."""
    model.hf_quantizer, model.is_quantized, model.quantization_method = Quantizer(settings), True, METHOD
    model.config.quantization_config = settings
