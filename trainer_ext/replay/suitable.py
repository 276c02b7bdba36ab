"""Which decoder layers a graph can stand in for. No Python runs in one, and it draws no random numbers."""

from functools import partial
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..layers.experts import IMPLEMENTATION, fused_activation, is_experts
from ..layers.lora import LoraLinear, ParamWrapper
from ..layers.recompute import checkpoint_of

# Outside attention these treat each token alone, and their experts' output is only scaled and added to the residual.
# Each is tested against stock.
LAYERS = {"Qwen3MoeDecoderLayer", "MixtralDecoderLayer", "GraniteMoeDecoderLayer", "LlamaDecoderLayer"}
KNOWN_CODE = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "trainer_ext.")
KNOWN_HOOKS = ("transformers.utils.output_capturing", "trainer_ext.layers.routing", "trainer_ext.layers.recompute")
CHANCES = {"jitter_noise", "attention_dropout", "p"}


def checkpoints_plainly(layer: Any) -> bool:
    """Without offloading, or a policy for what to keep."""
    function = checkpoint_of(layer) if layer.gradient_checkpointing and layer.training else None
    return isinstance(function, partial) and function.func is checkpoint and set(function.keywords) <= {"use_reentrant"}


def is_watched(inner: list[nn.Module]) -> bool:
    """Whether someone else's hook expects to be called."""
    for module in inner:
        if module._backward_hooks or module._backward_pre_hooks:
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
            if any(getattr(hook, "__module__", None) not in KNOWN_HOOKS for hook in hooks):
                return True
    return False


def obstacle(layer: nn.Module, inner: list[Any], dtype: Any) -> str | None:
    """`inner` are the layer's modules without itself."""
    for name, weight in layer.named_parameters():
        if ".lora_" not in name and (weight.requires_grad and layer.training):
            return "weights besides the adapters are trained"
        if ".lora_" not in name and weight.dtype != dtype:
            return "the weights differ in dtype"
    for module in inner:
        state, kind = vars(module), type(module)
        own = getattr(state.get("forward", kind), "func", kind)
        if not (kind.__module__.startswith(KNOWN_CODE) and own.__module__.startswith(KNOWN_CODE)) or (
            "forward" in state and not isinstance(state["forward"], partial)
        ):
            return f"they hold a {kind.__module__}.{kind.__name__} with a forward that is not known"
        if module.training and any(state[name] for name in CHANCES & state.keys()):
            return "they have dropout or jitter"
        if isinstance(module, BaseTunerLayer) and not (
            isinstance(module, ParamWrapper) or (isinstance(module, LoraLinear) and module.fusable())
        ):
            return "an adapter is not plain LoRA"
        if is_experts(module) and not (
            fused_activation(module)
            and module.config._experts_implementation == IMPLEMENTATION
            and "peers" not in state
        ):
            return "their experts do not run on this GPU's kernels alone"
    return None


def active_weights(layer: nn.Module) -> float:
    """How many frozen weights one token is multiplied by."""
    top_k = getattr(layer.self_attn.config, "num_experts_per_tok", 0)  # type: ignore[union-attr]
    frozen = (weight for name, weight in layer.named_parameters() if ".lora_" not in name)
    return sum(weight.numel() * (top_k / len(weight) if weight.ndim == 3 else 1) for weight in frozen)
