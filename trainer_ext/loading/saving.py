"""PEFT's models, subclassed so that a saved adapter holds all that the run changed, and says what its base was."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..log import log_once
from .base_record import write_base_record
from .model_card import describe_base_in_card
from .origin import current_record

if TYPE_CHECKING:
    from peft import PeftModel as _Base
else:
    _Base = object


class _SavesBaseRecord(_Base):
    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        safe_serialization: bool = True,
        selected_adapters: list[str] | None = None,
        save_embedding_layers: str | bool = "auto",
        is_main_process: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Save as PEFT does, and add the base record and the weights that PEFT leaves out."""
        record = replace(current_record(self), trained_weights=sorted(_changed_base_weights(self, resized=False)))
        for config in self.peft_config.values():
            # PEFT's `AutoPeftModel` loads the base at this revision.
            config.revision = record.revision or config.revision
        resized = record.vocab_size is not None and save_embedding_layers is not False
        if resized:
            # PEFT looks for a new size in the top config only, where multimodal models have none.
            save_embedding_layers = True
        super().save_pretrained(
            save_directory,
            safe_serialization,
            selected_adapters,
            save_embedding_layers,
            is_main_process,
            *args,
            **kwargs,
        )
        if not is_main_process:
            return
        for adapter in selected_adapters or self.peft_config:
            folder = Path(save_directory) if adapter == "default" else Path(save_directory, adapter)
            write_base_record(record, folder)
            if safe_serialization:
                _add_missing_tensors(folder / SAFETENSORS_WEIGHTS_NAME, _changed_base_weights(self, resized))
        describe_base_in_card(Path(save_directory), record)


class PeftModel(_SavesBaseRecord, peft.PeftModel):
    pass


class PeftModelForCausalLM(_SavesBaseRecord, peft.PeftModelForCausalLM):
    pass


class PeftModelForSequenceClassification(_SavesBaseRecord, peft.PeftModelForSequenceClassification):
    pass


_SUBCLASSES = {
    peft.PeftModel: PeftModel,
    peft.PeftModelForCausalLM: PeftModelForCausalLM,
    peft.PeftModelForSequenceClassification: PeftModelForSequenceClassification,
}


def record_base_on_save(model: peft.PeftModel) -> None:
    """Make `model.save_pretrained` write the base record. The model must have an origin."""
    if type(model) in _SUBCLASSES:
        model.__class__ = _SUBCLASSES[type(model)]
    elif not isinstance(model, _SavesBaseRecord):
        log_once(f"A {type(model).__name__} saves no record of its base. Give the base's settings when you load it.")


def _changed_base_weights(model: peft.PeftModel, resized: bool) -> dict[str, Tensor]:
    """Return the base model's own weights that differ from the checkpoint's: trained ones, and resized embeddings."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings()) if resized else ()
    resized_weights = {weight for module in embeddings if module is not None for weight in module.parameters()}
    return {
        name: weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if model.peft_config.keys().isdisjoint(name.split(".")) and name.startswith("base_model.")
        if weight.requires_grad or (weight in resized_weights and ".original_module." not in name)
    }


def _add_missing_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with safe_open(path, "pt") as file:
        missing = tensors.keys() - set(file.keys())
    if missing:
        added = {name: tensors[name].detach().to("cpu", copy=True).contiguous() for name in missing}
        draft = path.with_suffix(".partial")
        save_file(load_file(path) | added, draft, {"format": "pt"})
        draft.replace(path)
