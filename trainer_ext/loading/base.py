"""Load the base model in its weight format, before any adapter is added."""

import os
from typing import Any

import torch
from peft import PeftConfig, PeftModel

from ..backends.capabilities import FORMATS, require_fp8_hardware
from ..backends.defaults import apply_safe_defaults
from ..backends.device import default_device, detect
from ..formats.tensor import QuantisedTensor, format_of
from ..layers.attention import other_layer_kinds
from ..layers.experts import expert_count, experts_modules, peers_of
from ..layers.peers import ALONE, Peers
from ..messages import InputError, say_once
from . import quantizer
from .divide import adapt_own_experts, check_divisible, divide
from .quantise import quantise_model
from .source import Source, read_source
from .targets import resolve_targets


def load_base(
    name_or_model: Any, peft_config: PeftConfig | None, weight_format: str, fp8_activations: bool | None,
    options: dict[str, Any], train_on: torch.device | None = None, peers: Peers = ALONE, layers_later: bool = False,
) -> tuple[Any, PeftConfig | None, float]:  # fmt: skip
    """The model in its format, and `resolve_targets`' results. What can be refused is, before any weight loads.

    With `layers_later`, a checkpoint's decoder layers are left for `shard` to read.
    """
    if weight_format not in ("auto", *FORMATS):
        raise InputError(f"weight_format must be one of auto, {', '.join(FORMATS)}, not {weight_format!r}.")
    source = None
    if isinstance(name_or_model, str | os.PathLike):
        source = read_source(os.fspath(name_or_model), **options)
        model = source.skeleton()
        foreign = _foreign_quantisation(source, model)
        stored = "bf16" if foreign or source.scheme is None else source.scheme.format
    else:
        model, stored = name_or_model, _format_of_object(name_or_model, options)
        foreign = None

    format = stored if weight_format == "auto" else weight_format
    if format != stored and (foreign or (stored != "bf16" and not (source and format == "bf16"))):
        raise InputError(f"The weights are already quantised, so weight_format={format} cannot apply. Use auto.")
    if layers_later and (foreign or getattr(model, "quantization_method", None) not in (None, quantizer.METHOD)):
        raise InputError("FSDP does not shard weights that another library has quantised. Use weight_format.")
    has_adapter = isinstance(model, PeftModel)
    if has_adapter and peft_config is not None:
        raise InputError("The model already has an adapter, so `peft_config` cannot add one. Leave one of them out.")
    if train_on and format != "bf16" and peft_config is None and not has_adapter:
        raise InputError(f"{format} weights are frozen, so they train only with LoRA. Set `peft_config` or `use_peft`.")
    if fp8_activations:
        if format != "fp8":
            raise InputError(f"fp8_activations needs FP8 weights, and these are {format}.")
        require_fp8_hardware(detect(train_on or default_device()), "fp8_activations", "fp8_activations=false")
    resolved, dropout = (None, 0.0) if peft_config is None else resolve_targets(peft_config, model, format != "bf16")
    counts = {}
    if peers is not ALONE and peers is not peers_of(model):
        check_divisible(model, peers.size)
        counts = {name: expert_count(module) for name, module in experts_modules(model)}

    apply_safe_defaults(format)
    if source:
        own = {name: peers.own(count) for name, count in counts.items()}
        scheme = None if foreign else source.scheme
        settings = quantizer.Quantisation(format, bool(fp8_activations), scheme, own, layers_later)
        ours = own or layers_later or {format, stored} != {"bf16"}
        model = _from_pretrained(source, model, foreign or (settings if ours else None))
    if counts:
        divide(model, peers, list(counts.values()), from_checkpoint=source is not None)
    if resolved:
        adapt_own_experts(resolved, model)
    if source:
        return model, resolved, dropout
    if format != stored:
        base = model.get_base_model() if has_adapter else model
        device = train_on or (default_device() if model.device.type == "cpu" else model.device)
        quantise_model(base, format, bool(fp8_activations), device)
        quantizer.mark_quantised(base, quantizer.Quantisation(format, bool(fp8_activations)))
        model.to(device)
    elif fp8_activations is not None:
        for weight in (each for each in model.parameters() if isinstance(each, QuantisedTensor)):
            weight.fp8_activations = fp8_activations
    return model, resolved, dropout


def _foreign_quantisation(source: Source, skeleton: Any) -> Any:
    """A quantisation that is left to transformers. Only dense models can have one."""
    bits = [name for name in ("load_in_4bit", "load_in_8bit") if source.options.get(name)]
    given: Any = source.options.get("quantization_config")
    settings = given.to_dict() if hasattr(given, "to_dict") else given or source.quantisation or {}
    bits += [name for name in ("load_in_4bit", "load_in_8bit") if settings.get(name)]
    if not bits and given is None:
        return None
    if next(experts_modules(skeleton), None):
        instead = "nvfp4" if "load_in_4bit" in bits else "bf16" if settings.get("dequantize") else "fp8"
        what = f"bitsandbytes ({bits[0]}) skips the experts" if bits else "`quantization_config` is not supported"
        raise InputError(f"On a Mixture-of-Experts model, {what}. Use weight_format={instead} instead.")
    from transformers import BitsAndBytesConfig

    return given or BitsAndBytesConfig.from_dict(settings or {bits[0]: True})


def _format_of_object(model: Any, options: dict[str, Any]) -> str:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"The model must be a name, a folder or a transformers model, not a {type(model).__name__}.")
    if options:
        raise InputError(f"The model is already loaded, so `{next(iter(options))}` cannot apply to it.")
    theirs = getattr(model, "quantization_method", None)
    if theirs not in (None, quantizer.METHOD) and any("expert" in name for name, _ in model.named_parameters()):
        raise InputError(
            f"This model was quantised by transformers ({getattr(theirs, 'value', theirs)}), where LoRA on experts is"
            " lost. Pass the checkpoint's name instead, with weight_format=auto, fp8 or nvfp4."
        )
    return format_of(model)


def _from_pretrained(source: Source, skeleton: Any, quantisation: Any) -> Any:
    options = {name: value for name, value in source.options.items() if not name.startswith("load_in_")}
    options["quantization_config"] = quantisation
    if options.get("device_map") is None:
        options["device_map"] = {"": default_device()}
    if not other_layer_kinds(skeleton):
        # Recurrent layers need the Hub's kernels. Elsewhere they would only be downloaded to replace ours.
        options.setdefault("use_kernels", False)
    if isinstance(quantisation, quantizer.Quantisation):
        quantizer.register()
        if quantisation.weight_format == "bf16" and quantisation.stored:
            say_once(f"weight_format=bf16: all of {source.name} is dequantised, which takes 2 to 4 times the memory.")
        quantised = quantisation.stored or quantisation.weight_format != "bf16"
        if quantised and not (options.get("dtype") or options.get("torch_dtype") or source.config.dtype):
            options["dtype"] = torch.bfloat16
    try:
        return source.architecture.from_pretrained(source.name, config=source.config, **options)
    except OSError as error:
        raise InputError(f"The weights of {source.name} cannot be read: {error}") from error
