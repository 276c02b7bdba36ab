"""One `ModelSpec` for each model family. No other module names a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedConfig

RouterKind = Literal[
    "softmax",
    "softmax_fp32",
    "topk_softmax",
    "topk_softmax_fp32",
    "scaled_softmax",
    "sigmoid",
    "sigmoid_fp32",
    "grouped_sigmoid",
]


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a family beyond what its config and modules show. The default is right for any family.

    Attributes:
        name: The family's name in the docs.
        class_prefix: How the names of its classes in transformers begin. A fusion applies only to those very classes.
        tested: The tests compare it with stock transformers. Any other family is compared at its first use.
        attention: What its attention module computes around the attention itself.
            standard: projections, an optional QK norm, and RoPE on all of a head, its first part or none of it.
            gated: the same, and `q_proj` also gives a sigmoid gate for the output.
            value_norm: standard, with a norm on the values. A layer with no `v_proj` takes them from `k_proj`.
            mla: low-rank projections, and a latent that `expand_kv` expands.
        window_from_config: Its attention passes on the config's `sliding_window`, and not the module's own.
        sparse_attention: An indexer chooses each token's keys.
            compressed: by groups of consecutive tokens, which the engine and the packed update can do too.
            own: in a way that only the family's own code knows.
        recurrent: The kind of its layers that carry a state from token to token.
        ngram_embedding: Some layers add an embedding of the last few tokens, from a table that stays on the host.
        residual_streams: Its layers read and write several residual streams, through gates.
        norm: How its RMSNorm scales: by `weight`, or by `1 + weight` if zero_centered.
        router: How its router scores.
            softmax: softmax, top-k and an optional renormalization. softmax_fp32 keeps the weights in fp32.
            topk_softmax: a bias, top-k, and softmax over those. topk_softmax_fp32 has no bias, and fp32 logits.
            scaled_softmax: softmax on a normed and scaled input, and a learned scale for each expert's weight.
            sigmoid: sigmoid, a bias for the choice alone that the block passes in, an optional renormalization and a
                scale. sigmoid_fp32 always renormalizes, has no scale, and keeps the weights in fp32.
            grouped_sigmoid: sigmoid in fp32, a bias for the choice alone, and a choice of groups first.
        shared_expert: Its MoE block adds an MLP to the routed experts: as it is, or through a sigmoid gate.
        fused_add_norm: Its layer is pre-norm blocks, whose outputs may be normed or scaled before they are added.
        piecewise_graphs: Outside attention and recurrences its layer treats each token alone.
        batch_invariant: The tests show that its rollouts and its update agree bit for bit in that mode.
        multiplies_logits: It multiplies its logits by `logits_scaling`, where other families divide.
        stored_expert_names: What its checkpoints call the stacked `gate_up_proj` and `down_proj`, which they keep
            beside the experts' module. LoRA targets may use these names.
        vllm_stacked_lora: The `model_type`s of its checkpoints for which vLLM takes expert LoRA in PEFT's stacked
            layout (`is_3d_moe_weight`). For any other, vLLM takes one A and B for each expert.
    """

    name: str = ""
    class_prefix: str = ""
    tested: bool = False
    attention: Literal["standard", "gated", "value_norm", "mla"] | None = None
    window_from_config: bool = False
    sparse_attention: Literal["compressed", "own"] | None = None
    recurrent: Literal["gated_delta_net", "mamba2", "short_conv"] | None = None
    ngram_embedding: bool = False
    residual_streams: bool = False
    norm: Literal["standard", "zero_centered"] | None = None
    router: RouterKind | None = None
    shared_expert: bool = False
    fused_add_norm: bool = False
    piecewise_graphs: bool = False
    batch_invariant: bool = False
    multiplies_logits: bool = False
    stored_expert_names: Mapping[str, str] = field(default_factory=dict)
    vllm_stacked_lora: tuple[str, ...] = ()


_GRANITE_EXPERT_NAMES = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}

# Llama's layer, which the other tested families vary.
_LLAMA = ModelSpec(tested=True, attention="standard", norm="standard", fused_add_norm=True, piecewise_graphs=True)
_DEEPSEEK = replace(_LLAMA, attention="mla", router="grouped_sigmoid", shared_expert=True)
_GRANITE = replace(_LLAMA, router="topk_softmax_fp32", stored_expert_names=_GRANITE_EXPERT_NAMES)
_QWEN_HYBRID = replace(
    _LLAMA,
    attention="gated",
    recurrent="gated_delta_net",
    norm="zero_centered",
    router="softmax",
    shared_expert=True,
)


def _family(name: str, class_prefix: str, like: ModelSpec = _LLAMA, **differences: Any) -> ModelSpec:
    return replace(like, name=name, class_prefix=class_prefix, **differences)


SPECS = {
    "qwen3_moe": _family("Qwen3-MoE", "Qwen3Moe", window_from_config=True, router="softmax", batch_invariant=True),
    "qwen3_5_moe_text": _family(
        "Qwen3.5-MoE", "Qwen3_5Moe", _QWEN_HYBRID, vllm_stacked_lora=("qwen3_5_moe",), batch_invariant=True
    ),
    "qwen3_next": _family("Qwen3-Next", "Qwen3Next", _QWEN_HYBRID, batch_invariant=True),
    "qwen4_moe_text": _family(
        "Qwen4-MoE",
        "Qwen4MoeText",
        _QWEN_HYBRID,
        sparse_attention="compressed",
        ngram_embedding=True,
        residual_streams=True,
        fused_add_norm=False,
    ),
    "qwen2_moe": _family("Qwen2-MoE", "Qwen2Moe", router="softmax", shared_expert=True, batch_invariant=True),
    "gemma4_text": _family(
        "Gemma 4",
        "Gemma4",
        attention="value_norm",
        router="scaled_softmax",
        batch_invariant=True,
        vllm_stacked_lora=("gemma4", "gemma4_text"),
    ),
    "gpt_oss": _family(
        "gpt-oss", "GptOss", router="topk_softmax", vllm_stacked_lora=("gpt_oss",), batch_invariant=True
    ),
    "nemotron_h": _family(
        "Nemotron-H", "NemotronH", _DEEPSEEK, attention="standard", recurrent="mamba2", batch_invariant=True
    ),
    "glm4_moe": _family("GLM-4.5", "Glm4Moe", _DEEPSEEK, attention="standard", batch_invariant=True),
    "glm4_moe_lite": _family("GLM-4.7-Flash", "Glm4MoeLite", _DEEPSEEK, batch_invariant=True),
    "deepseek_v3": _family("DeepSeek-V3", "DeepseekV3", _DEEPSEEK, batch_invariant=True),
    "minimax_m2": _family("MiniMax-M2", "MiniMaxM2", router="sigmoid_fp32", batch_invariant=True),
    "lfm2_moe": _family("LFM2-MoE", "Lfm2Moe", recurrent="short_conv", router="sigmoid", batch_invariant=True),
    "granitemoe": _family("GraniteMoE", "GraniteMoe", _GRANITE, batch_invariant=True),
    "granitemoehybrid": _family(
        "Granite 4 hybrid", "GraniteMoeHybrid", _GRANITE, recurrent="mamba2", batch_invariant=True
    ),
    "mixtral": _family("Mixtral", "Mixtral", window_from_config=True, router="softmax_fp32", batch_invariant=True),
    "olmoe": _family("OLMoE", "Olmoe", router="softmax", batch_invariant=True),
    "llama": _family("Llama", "Llama", batch_invariant=True),
    "deepseek_v32": ModelSpec("DeepSeek-V3.2", sparse_attention="own"),
    "deepseek_v4": ModelSpec("DeepSeek-V4", sparse_attention="own"),
    "glm_moe_dsa": ModelSpec("GLM-5", sparse_attention="own"),
    "hyperclovax": ModelSpec("HyperCLOVA X", multiplies_logits=True),
    "granitemoeshared": ModelSpec("GraniteMoE Shared", stored_expert_names=_GRANITE_EXPERT_NAMES),
    "granitemoe_swa": ModelSpec("GraniteMoE SWA", stored_expert_names=_GRANITE_EXPERT_NAMES),
    "qwen3_vl_moe_text": _family(
        "Qwen3-VL-MoE", "Qwen3VLMoeText", tested=False, router="softmax", vllm_stacked_lora=("qwen3_vl_moe",)
    ),
    "qwen3_omni_moe_text": ModelSpec("Qwen3-Omni-MoE", vllm_stacked_lora=("qwen3_omni_moe",)),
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
