"""Fast LoRA fine-tuning and GRPO for Mixture-of-Experts models. Names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl import (
        DatasetMixtureConfig,
        ScriptArguments,
        TrlParser,
        get_dataset,
        get_peft_config,
        get_quantization_config,
    )

    from .configs import GRPOConfig, ModelConfig, SFTConfig
    from .loading.model import load_model
    from .platforms.env import apply_safe_defaults
    from .rollout.generate import generate
    from .trainers.grpo import GRPOTrainer
    from .trainers.sft import SFTTrainer

__all__ = [
    "DatasetMixtureConfig",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelConfig",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "TrlParser",
    "apply_safe_defaults",
    "generate",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
    "load_model",
]

# The other names are TRL's own. Its scripts import them on the same line as a trainer.
_HOMES = {
    "GRPOConfig": "configs",
    "GRPOTrainer": "trainers.grpo",
    "ModelConfig": "configs",
    "SFTConfig": "configs",
    "SFTTrainer": "trainers.sft",
    "apply_safe_defaults": "platforms.env",
    "generate": "rollout.generate",
    "load_model": "loading.model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}" if name in _HOMES else "trl", __name__), name)
