"""`load_model`: a checkpoint or a model in, and the same model on our kernels out."""

import os
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model

from ..layers.peers import ALONE, Peers
from ..messages import InputError
from .adapters import attach_adapter, read_adapter
from .base import load_base
from .patch import adopt


def load_model(
    name_or_model: Any,
    peft_config: PeftConfig | None = None,
    adapter: str | os.PathLike[str] | None = None,
    weight_format: str = "auto",
    *,
    fp8_activations: bool | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """An ordinary transformers or PEFT model that runs on our kernels.

    `name_or_model` is a Hub name, a folder, or a model, which is changed in place. `peft_config` adds a new
    adapter; `adapter` loads a saved one, trainable. `weight_format` is auto (the checkpoint's own), bf16, fp8,
    nvfp4 or mxfp4. `fp8_activations` rounds the inputs of FP8 weights to FP8 too.
    """
    return load_among(
        ALONE, name_or_model, peft_config, adapter, weight_format, fp8_activations, from_pretrained_kwargs
    )


def load_among(
    peers: Peers, name_or_model: Any, peft_config: PeftConfig | None, adapter: str | os.PathLike[str] | None,
    weight_format: str, fp8_activations: bool | None, options: dict[str, Any],
) -> Any:  # fmt: skip
    """`load_model`, with the experts divided among `peers`."""
    if peft_config is not None and adapter is not None:
        raise InputError("Give `peft_config` for a new adapter or `adapter` for a saved one, not both.")
    if adapter is not None and isinstance(name_or_model, PeftModel):
        raise InputError("The model already has an adapter, so `adapter` cannot add one. Pass its base model.")
    saved = None if adapter is None else read_adapter(os.fspath(adapter))
    model, resolved, dropout = load_base(
        name_or_model, peft_config, weight_format, fp8_activations, options, peers=peers
    )
    if resolved:
        model = get_peft_model(model, resolved)
    elif saved:
        model = attach_adapter(model, saved)
    adopt(model, dropout)
    return model
