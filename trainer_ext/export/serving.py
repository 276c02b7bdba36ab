"""Write all that vLLM needs to serve an adapter as it was trained, and the arguments of `vllm serve` that do so."""

import json
from pathlib import Path

from transformers import PreTrainedModel

from ..errors import InputError
from ..loading.adapters import SavedAdapter
from ..loading.base_record import write_base_record
from ..loading.request import LoadRequest
from ..loading.source import ModelSource
from ..log import logger
from .adapted import attach_for_export, lora_layers
from .merged import check_stored_base, is_quantized_on_load, write_dequantized_base
from .model_folder import GENERATION_CONFIG, write_tokenizer_and_generation_config
from .vllm import ADAPTER, served_layers, write_for_vllm

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM can be started with.
DEQUANTIZED_BASE = "base"


def write_for_serving(
    request: LoadRequest, source: ModelSource, saved: SavedAdapter, folder: Path, shown_as: str
) -> list[str]:
    """Write the adapter into `folder`, and return the arguments that serve it once that is at `shown_as`."""
    model = source.meta_model()
    # A commit on the Hub cannot change, and its weights are not downloaded for this.
    checkpoint = source.checkpoint() if Path(source.name).is_dir() else None
    if checkpoint is not None:
        check_stored_base(request, checkpoint, checkpoint.locate_parameters(model))
    vocab_size = model.config.get_text_config().vocab_size
    attach_for_export(model, saved)
    _check_all_is_served(model, saved, vocab_size)
    config = model.peft_config[ADAPTER]
    named_base = saved.config.base_model_name_or_path if request.base_from_adapter else source.name
    revision = None if Path(source.name).is_dir() else source.options.get("revision")
    config.revision = getattr(revision, "resolved", revision)
    rank = max_lora_rank(write_for_vllm(model, config, named_base, folder), advice=" Use --to merged.")
    if saved.record:
        write_base_record(saved.record, folder)
    write_tokenizer_and_generation_config(source, saved, folder)

    if is_quantized_on_load(request, source):
        logger.info(
            "The adapter was trained on weights quantized to %s, and vLLM would not quantize them alike. They are"
            " written, dequantized, to %s. --weight-format bf16 serves the adapter on the original checkpoint instead.",
            request.weight_format,
            Path(shown_as, DEQUANTIZED_BASE),
        )
        (folder / DEQUANTIZED_BASE).mkdir()
        write_dequantized_base(request, source, saved, folder / DEQUANTIZED_BASE)
        arguments = [f"{shown_as}/{DEQUANTIZED_BASE}"]
    else:
        arguments = _base_arguments(source, saved, config.revision, model)
        if saved.has_tokenizer:
            arguments += ["--tokenizer", shown_as]
        if (folder / GENERATION_CONFIG).exists():
            arguments += ["--generation-config", shown_as]
    return arguments + _lora_arguments(model, rank, shown_as)


def max_lora_rank(rank: int, advice: str = "") -> int:
    """Return the smallest `max_lora_rank` of vLLM's that fits `rank`. If none does, the error ends with `advice`."""
    if rank > LORA_RANKS[-1]:
        raise InputError(f"vLLM takes LoRA ranks up to {LORA_RANKS[-1]}, and this adapter has {rank}.{advice}")
    return next(supported for supported in LORA_RANKS if supported >= rank)


def _check_all_is_served(model: PreTrainedModel, saved: SavedAdapter, vocab_size: int) -> None:
    """Refuse an adapter of which vLLM would leave out a part."""
    if model.config.get_text_config().vocab_size != vocab_size:
        raise InputError("vLLM does not take an adapter that changes the vocabulary. Use --to merged.")
    if saved.record and saved.record.trained_weights:
        raise InputError(
            f"vLLM does not take trained weights such as {saved.record.trained_weights[0]}. Use --to merged."
        )
    served = served_layers(model)
    for name, layer in lora_layers(model):
        # Text alone leaves a tower's B at zero.
        if name not in served and layer.lora_B[ADAPTER].weight.any():
            raise InputError(f"vLLM leaves out the adapter on {name}, outside the language model. Use --to merged.")


def _base_arguments(
    source: ModelSource, saved: SavedAdapter, revision: str | None, model: PreTrainedModel
) -> list[str]:
    arguments = [as_path(source.name)]
    if revision:
        arguments += ["--revision", revision]
    if saved.record and saved.record.config_changes:
        arguments += ["--hf-overrides", json.dumps(saved.record.config_changes)]
    if model.dtype.itemsize == 2 and model.dtype != source.config.dtype:
        arguments += ["--dtype", str(model.dtype).removeprefix("torch.")]
    return arguments


def _lora_arguments(model: PreTrainedModel, rank: int, path: str) -> list[str]:
    arguments = ["--enable-lora", "--max-lora-rank", str(rank)]
    layers = served_layers(model)
    adapts_kv_b_proj = any(name.endswith(".kv_b_proj.weight") for name in layers)
    if model.get_output_embeddings() in layers.values():
        arguments.append("--enable-lora-embedding-modules")
    elif adapts_kv_b_proj:
        # The flag states a default. It came with the fix for `kv_b_proj`, so a vLLM without that does not start.
        arguments.append("--no-enable-lora-embedding-modules")
    if adapts_kv_b_proj:
        logger.warning("vLLM before 0.35 ignores the adapter on kv_b_proj, so the command starts only 0.35 or later.")
    # vLLM reads an item that has a comma as JSON.
    item = json.dumps({"name": "adapter", "path": path}) if "," in path else f"adapter={path}"
    return [*arguments, "--lora-modules", item]


def as_path(name: str) -> str:
    """Return a folder's name so that a command does not take it for a flag."""
    return f"./{name}" if name.startswith("-") else name
