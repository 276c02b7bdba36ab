"""Load a checkpoint's tokenizer or processor."""

from typing import Any

from transformers import AutoProcessor, AutoTokenizer
from trl.trainer.utils import model_accepts_images

from .source import HUB_OPTIONS


def load_processing_class(name: str, model: Any, given: dict[str, Any], options: dict[str, Any], **extra: Any) -> Any:
    """`given` are a trainer's arguments, and `options` those of `from_pretrained`."""
    loader = AutoProcessor if model_accepts_images(model) else AutoTokenizer
    hub = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
    return loader.from_pretrained(name, **hub, **extra)
