"""Two-layer models at real widths for `batch_invariant`, whose kernels depend on the widths."""

import pytest
import torch
from mismatch import with_adapter

from support.tiny import DEVICE, MROPE, tiny
from trainer_ext.models.batch_invariance import device_obstacle
from trainer_ext.platforms import ops
from trainer_ext.platforms.device import detect

VOCAB_SIZE = 8192
QWEN = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
EXPERTS = {"num_experts_per_tok": 8, "moe_intermediate_size": 768}
NARROW_MLP = {"intermediate_size": 768}
MLA = {
    **EXPERTS,
    **NARROW_MLP,
    "hidden_size": 2048,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "kv_lora_rank": 512,
    "q_lora_rank": 768,
    "qk_rope_head_dim": 64,
    "n_routed_experts": 32,
    "num_hidden_layers": 2,
}
DELTA_NET = {
    **QWEN,
    **EXPERTS,
    "num_experts": 32,
    "shared_expert_intermediate_size": 768,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
# Changes to `tiny.FAMILIES`. The first four have their published widths, but for the number of experts and Mixtral's
# MLP. Most others take Qwen's, and so its compiled kernels.
WIDTHS = {
    "qwen3_moe": {**QWEN, **EXPERTS, "num_experts": 32},
    "mixtral": {
        **QWEN,
        "hidden_size": 4096,
        "num_key_value_heads": 8,
        "intermediate_size": 3584,
        "sliding_window": 200,
    },
    "gpt_oss": {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
    },
    "gemma4_text": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "sliding_window": 200,
        "num_experts": 32,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "llama": {**QWEN, **NARROW_MLP},
    "qwen2_moe": {**QWEN, **EXPERTS, "num_experts": 32, "shared_expert_intermediate_size": 768},
    "olmoe": {**QWEN, **NARROW_MLP, "hidden_size": 4096, "num_experts": 16, "num_experts_per_tok": 8},
    "granitemoe": {
        **QWEN,
        **NARROW_MLP,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "residual_multiplier": 0.22,
        "embedding_multiplier": 12.0,
    },
    "glm4_moe": {**QWEN, **EXPERTS, **NARROW_MLP, "n_routed_experts": 32, "num_hidden_layers": 2},
    "minimax_m2": {**QWEN, **NARROW_MLP, "num_local_experts": 32, "num_experts_per_tok": 8, "rotary_dim": 64},
    "deepseek_v3": {**MLA, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm4_moe_lite": {**MLA, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "qwen3_next": DELTA_NET,
    "qwen3_5_moe_text": {**DELTA_NET, "rope_parameters": {**MROPE, "mrope_section": [6, 5, 5]}},
    "nemotron_h": {
        **QWEN,
        **EXPERTS,
        "n_routed_experts": 32,
        "moe_shared_expert_intermediate_size": 768,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
    },
    "granitemoehybrid": {
        **QWEN,
        **NARROW_MLP,
        "hidden_size": 4096,
        "num_local_experts": 16,
        "num_experts_per_tok": 8,
        "shared_intermediate_size": 768,
        "mamba_n_heads": 128,
        "mamba_d_state": 128,
    },
    "lfm2_moe": {**QWEN, **EXPERTS, **NARROW_MLP, "num_experts": 32},
}


def wide(family="qwen3_moe", **changes):
    sizes = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.02, "max_position_embeddings": 8192}
    with DEVICE:
        return tiny(family, torch.bfloat16, **{**sizes, **WIDTHS[family], **changes})


def invariant_model(family="qwen3_moe", batch_invariant=True, **loading):
    return with_adapter(wide(family), batch_invariant=batch_invariant, **loading)


@pytest.fixture
def hopper(monkeypatch):
    """Skip on any other GPU, and compile only the kernels that a test runs."""
    if reason := device_obstacle(detect(DEVICE)):
        pytest.skip(reason)
    monkeypatch.setattr(ops, "MIN_WEIGHTS_FOR_WARMUP", float("inf"))
