"""The names of the files that make up a saved model. A push takes only these, and a new run sets them aside."""

from collections.abc import Iterable
from pathlib import Path

from torch import nn

from ...loading.base_record import RECORD_NAME

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (*ADAPTER_WEIGHTS, "adapter_config.json", RECORD_NAME)
FULL_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
FULL_MODEL_FILES = (
    *FULL_WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "config.json",
    # The code that `trust_remote_code` runs.
    "configuration_*.py",
    "modeling_*.py",
)
SHARED_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece*.model",
    "tokenization_*.py",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
MODEL_CARD = "README.md"


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Return the entries of `folder` that match any of the glob `patterns`."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def adapter_patterns(model: nn.Module, names: Iterable[str] = ADAPTER_FILES) -> list[str]:
    """Return the patterns of adapter files. PEFT saves an adapter that is not the default one in a subfolder."""
    subfolders = {"ref", *getattr(model, "peft_config", ())} - {"default"}
    return [*names, *(f"{subfolder}/{name}" for subfolder in subfolders for name in names)]


def model_files(folder: Path, model: nn.Module) -> list[Path]:
    """Return the files in `folder` that a save of `model` writes, without the model card."""
    own = adapter_patterns(model) if has_adapter(model) else FULL_MODEL_FILES
    return matching(folder, [*own, *SHARED_FILES])
