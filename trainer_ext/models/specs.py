"""One `ModelSpec` for each model family. No other module names a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a family beyond what its config and modules show. The default is right for any family.

    Attributes:
        name: The family's name in the docs.
        class_prefix: How the names of its classes in transformers begin. A fusion applies only to those very classes.
        tested: The tests compare it with stock transformers. Any other family is compared at its first use.
        fused_attention: Its attention is projections, an optional QK norm per head, and RoPE over the whole head.
        window_from_config: Its attention passes on the config's `sliding_window`.
        fused_router: Its router is softmax, top-k and an optional renormalization. The value is the type of the routing
            weights: that of the logits, or fp32.
        fused_add_norm: Its layer is norm, attention, add, norm, `mlp`, add.
        piecewise_graphs: Outside attention its layer treats each token alone, and the experts' output is only scaled
            and added to the residual.
        mla: Its attention is MLA, and expands the latent in `expand_kv`.
        attention_sinks: Its attention has sinks, which the packed update lacks.
        clamped_swiglu: Its experts interleave gate and up, clamp both, and take `alpha` and `limit` from the module.
        multiplies_logits: It multiplies its logits by `logits_scaling`, where other families divide.
        stored_expert_names: What its checkpoints call the stacked `gate_up_proj` and `down_proj`, which they keep
            beside the experts' module. LoRA targets may use these names.
        vllm_stacked_lora: The `model_type`s of its checkpoints for which vLLM takes expert LoRA in PEFT's stacked
            layout (`is_3d_moe_weight`). For any other, vLLM takes one A and B for each expert.
    """

    name: str = ""
    class_prefix: str = ""
    tested: bool = False
    fused_attention: bool = False
    window_from_config: bool = False
    fused_router: Literal["logits", "fp32"] | None = None
    fused_add_norm: bool = False
    piecewise_graphs: bool = False
    mla: bool = False
    attention_sinks: bool = False
    clamped_swiglu: bool = False
    multiplies_logits: bool = False
    stored_expert_names: Mapping[str, str] = field(default_factory=dict)
    vllm_stacked_lora: tuple[str, ...] = ()


_GRANITE_EXPERT_NAMES = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}

SPECS = {
    "qwen3_moe": ModelSpec(
        "Qwen3-MoE",
        "Qwen3Moe",
        tested=True,
        fused_attention=True,
        window_from_config=True,
        fused_router="logits",
        fused_add_norm=True,
        piecewise_graphs=True,
    ),
    "mixtral": ModelSpec(
        "Mixtral",
        "Mixtral",
        tested=True,
        fused_attention=True,
        window_from_config=True,
        fused_router="fp32",
        fused_add_norm=True,
        piecewise_graphs=True,
    ),
    "llama": ModelSpec("Llama", "Llama", tested=True, fused_attention=True, fused_add_norm=True, piecewise_graphs=True),
    "granitemoe": ModelSpec(
        "GraniteMoE",
        "GraniteMoe",
        tested=True,
        fused_attention=True,
        piecewise_graphs=True,
        stored_expert_names=_GRANITE_EXPERT_NAMES,
    ),
    "qwen2_moe": ModelSpec("Qwen2-MoE", "Qwen2Moe", tested=True),
    "olmoe": ModelSpec("OLMoE", "Olmoe", tested=True),
    "glm4_moe": ModelSpec("GLM-4.5", "Glm4Moe", tested=True),
    "deepseek_v3": ModelSpec("DeepSeek-V3", "DeepseekV3", tested=True, mla=True),
    "gpt_oss": ModelSpec(
        "gpt-oss", "GptOss", tested=True, attention_sinks=True, clamped_swiglu=True, vllm_stacked_lora=("gpt_oss",)
    ),
    "qwen3_next": ModelSpec("Qwen3-Next", "Qwen3Next", tested=True),
    "qwen3_5_moe_text": ModelSpec("Qwen3.5-MoE", "Qwen3_5Moe", tested=True, vllm_stacked_lora=("qwen3_5_moe",)),
    "nemotron_h": ModelSpec("Nemotron-H", "NemotronH", tested=True),
    "hyperclovax": ModelSpec("HyperCLOVA X", multiplies_logits=True),
    "granitemoeshared": ModelSpec("GraniteMoE Shared", stored_expert_names=_GRANITE_EXPERT_NAMES),
    "granitemoehybrid": ModelSpec("GraniteMoE Hybrid", stored_expert_names=_GRANITE_EXPERT_NAMES),
    "granitemoe_swa": ModelSpec("GraniteMoE SWA", stored_expert_names=_GRANITE_EXPERT_NAMES),
    "qwen3_vl_moe_text": ModelSpec("Qwen3-VL-MoE", vllm_stacked_lora=("qwen3_vl_moe",)),
    "qwen3_omni_moe_text": ModelSpec("Qwen3-Omni-MoE", vllm_stacked_lora=("qwen3_omni_moe",)),
    "gemma4_text": ModelSpec("Gemma 4", vllm_stacked_lora=("gemma4", "gemma4_text")),
}

# What opens and what closes reasoning, in the text of chat templates. These are no field of a spec, because a
# fine-tune often takes another family's template.
REASONING_MARKERS = (
    ("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Nemotron, MiniMax, Kimi and most others
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),  # Seed-OSS
    ("◁think▷", "◁/think▷"),  # Kimi-VL
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|channel|>analysis", "<|channel|>final<|message|>"),  # gpt-oss
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("<|content_thinking|>", "<|content_text|>"),  # Inkling
    ("Here is my thought process:", "Here is my response:"),  # Granite
)


def spec_of(config: PreTrainedConfig) -> ModelSpec:
    """Return the spec of the config's text model."""
    # The class's type, since a checkpoint may run on another family's classes under a name of its own.
    return SPECS.get(type(config.get_text_config()).model_type, ModelSpec())


def common_rms_norm() -> type[nn.Module]:
    """Return the RMSNorm class that most families copy under a name of their own."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    return LlamaRMSNorm
