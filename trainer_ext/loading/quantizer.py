"""Our entry in transformers' quantizer registry: it takes quantised or divided weights from `from_pretrained`."""

import re
from functools import cache
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..messages import say_once
from .checkpoint import ALL, COMPANION, Checkpoint
from .quantise import Slot, kernel_weights, quantise_model, rounded, slots_to_round
from .schemes import Scheme

METHOD = "trainer_ext"


class Quantisation(QuantizationConfigMixin):
    """`weight_format` is what the model will hold. `stored` is the checkpoint's scheme, or None for floats.

    `own` gives, by module name, the experts to read where they are divided.
    """

    def __init__(
        self, weight_format: str, fp8_activations: bool, stored: Scheme | None = None,
        own: dict[str, slice] | None = None, **_: Any,
    ) -> None:  # fmt: skip
        self.quant_method, self.weight_format = METHOD, weight_format
        self.fp8_activations, self.stored, self.own = fp8_activations, stored, own or {}

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("stored", "own")}


class Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        say_once("A quantised model is not saved whole. Save its adapter, and use `trainer-ext export` to merge it.")
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        wanted, self.checkpoint = self.quantization_config, Checkpoint(checkpoint_files)
        found = {name: sources for name, sources in self.checkpoint.sources(model).items() if sources}
        if wanted.stored:
            names = [name for name, sources in found.items() if self.checkpoint.is_quantised(sources)]
        elif wanted.weight_format != "bf16":
            names = [name for name in slots_to_round(model, wanted.weight_format) if name in found]
        else:
            names = []
        divided = [name for name in kernel_weights(model) if name.rpartition(".")[0] in wanted.own and name in found]
        self.floats = set(divided) - set(names)
        names += sorted(self.floats)
        self.kept = set(kernel_weights(model)) if wanted.weight_format != "bf16" else set()
        self.plan = {name: (Slot.of(model, name), found[name]) for name in names}
        self.orders = {slot.module: list(slot.module._parameters) for slot, _sources in self.plan.values()}
        for slot, _sources in self.plan.values():
            # No longer a parameter, so transformers neither loads nor allocates it.
            delattr(slot.module, slot.attribute)
            setattr(slot.module, slot.attribute, torch.empty(slot.shape, dtype=slot.dtype, device="meta"))
        ours = {COMPANION, r"\.weight_packed$", *(f"^{re.escape(name)}" for name in names)}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        wanted, checkpoint = self.quantization_config, self.__dict__.pop("checkpoint")
        for name, (slot, sources) in self.__dict__.pop("plan").items():
            device, own = _device_near(model, name), wanted.own.get(name.rpartition(".")[0], ALL)
            part = slot if own == ALL else slot.part(own)
            if name in self.floats:
                part.hold_floats(checkpoint.floats(name, slot, sources, own).to(device, slot.dtype, copy=True))
                continue
            if wanted.stored:
                weight = checkpoint.codes(name, slot, sources, wanted.stored, device, own)
            else:
                weight = rounded(name, slot, checkpoint.floats(name, slot, sources, own), wanted.weight_format, device)
            if name in self.kept:
                part.hold(weight, wanted.fp8_activations)
                continue
            part.hold_decoded(weight)
            if self.kept:
                pattern = re.sub(r"\d+", "*", name)
                say_once(f"{pattern} is decoded to {slot.dtype}: only experts and linear layers stay quantised.")
        # PEFT names a module's adapters by the order of its parameters.
        for module, order in self.__dict__.pop("orders").items():
            module._parameters = {name: module._parameters[name] for name in order}
        if not self.kept:
            self.remove_quantization_config(model)
        elif not wanted.stored:
            quantise_model(model, wanted.weight_format, wanted.fp8_activations, model.device)


def _device_near(model: Any, name: str) -> torch.device:
    while (parameter := next(model.get_submodule(name := name.rpartition(".")[0]).parameters(), None)) is None:
        pass
    return parameter.device


@cache
def register() -> None:
    register_quantization_config(METHOD)(Quantisation)
    register_quantizer(METHOD)(Quantizer)


def mark_quantised(model: Any, settings: Quantisation) -> None:
    """What `from_pretrained` records, for a model that was quantised in memory."""
    model.hf_quantizer, model.is_quantized, model.quantization_method = Quantizer(settings), True, METHOD
    model.config.quantization_config = settings
