"""Fast LoRA fine-tuning and GRPO for Mixture-of-Experts models. Names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends.defaults import apply_safe_defaults
    from .configs import GRPOConfig, SFTConfig
    from .grpo import GRPOTrainer
    from .loading.model import load_model
    from .rollout.generation import generate
    from .sft import SFTTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "SFTConfig", "SFTTrainer", "apply_safe_defaults", "generate", "load_model"]

_HOMES = {
    "GRPOConfig": "configs",
    "GRPOTrainer": "grpo",
    "SFTConfig": "configs",
    "SFTTrainer": "sft",
    "apply_safe_defaults": "backends.defaults",
    "generate": "rollout.generation",
    "load_model": "loading.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
