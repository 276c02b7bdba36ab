"""Each family's norms, attention modules and decode layers on our forwards, against its own."""

import copy

import pytest
import torch
from support.fast_paths import check_rollout, check_update, count_calls
from support.tiny import DEVICE, FAMILIES, as_if_trained, lora, pair, tiny, token_lists

from trainer_ext.layers.decoder_layer import FusedAddNorm, fused_add_norm_obstacle
from trainer_ext.layers.forward_batch import ForwardBatch, set_forward_batch
from trainer_ext.layers.fused_attention import fused_attention_forward
from trainer_ext.layers.overrides import override_of
from trainer_ext.layers.rms_norm import RMSNorm
from trainer_ext.models.inspection import base_model, decoder_layers
from trainer_ext.models.patch import apply_fast_paths
from trainer_ext.models.probe import probe, run_backbone
from trainer_ext.models.specs import SPECS
from trainer_ext.platforms import norm_ops

VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("olmoe", {"clip_qkv": 0.5}),
    ("glm4_moe", {"use_qk_norm": True}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    ("granitemoehybrid", {"position_embedding_type": "rope"}),
    ("gemma4_text", {"attention_k_eq_v": False, "enable_moe_block": False}),
]


def each_variant(variants):
    names = ["-".join([family, *changes]) for family, changes in variants]
    return pytest.mark.parametrize(("family", "changes"), variants, ids=names)


def patched_and_stock(family, **changes):
    stock = as_if_trained(tiny(family, **changes)).requires_grad_(False)
    ours = copy.deepcopy(stock)
    apply_fast_paths(ours)
    return ours, stock


def calls_in_a_forward(model, names):
    """Return each named module's arguments in the model's own forward."""
    calls = {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs, name=name: calls.update({name: (args, kwargs)}), with_kwargs=True
        )
    model(torch.tensor(token_lists(7), device=DEVICE), use_cache=False)
    return dict(calls)


def causal_attention(module, query, key, value, options):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    positions = torch.arange(len(query), device=DEVICE)
    distances = positions[:, None] - positions
    hidden = (distances < 0) | (distances >= (options.get("sliding_window") or len(query)))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * options["scaling"]).masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if "s_aux" in options:
        lse = lse.logaddexp(options["s_aux"][:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse).exp(), value)


def output_and_gradient(module, args, kwargs):
    kwargs = dict(kwargs)
    x = (args[0] if args else kwargs.pop("hidden_states")).clone().requires_grad_()
    output = module(x, *args[1:], **kwargs)
    output = output[0] if isinstance(output, tuple) else output
    return output, torch.autograd.grad(output.sin().sum(), x)


@each_variant(VARIANTS)
def test_norms_and_attention_are_fused_and_equal_the_familys_own(family, changes, monkeypatch):
    ours, stock = patched_and_stock(family, **changes)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    norms, attention = (
        [name for name, module in stock.named_modules() if type(module).__name__.endswith(suffix)]
        for suffix in ("RMSNorm", "Attention")
    )
    assert norms and all(type(ours.get_submodule(name)) is RMSNorm for name in norms)
    assert attention and all(override_of(ours.get_submodule(name)) is fused_attention_forward for name in attention)
    ropes = count_calls(monkeypatch, norm_ops, "rope")
    calls = calls_in_a_forward(stock, norms + attention)
    for name, call in calls.items():
        with set_forward_batch(ForwardBatch(causal_attention), ours.config):
            got = output_and_gradient(ours.get_submodule(name), *call)
        torch.testing.assert_close(got, output_and_gradient(stock.get_submodule(name), *call), atol=1e-4, rtol=1e-4)
    has_rope = getattr(stock.model, "rotary_emb", None) or hasattr(stock.model, "pos_emb")
    assert len(ropes) == (len(attention) if has_rope else 0)


@each_variant([variant for variant in VARIANTS if SPECS[variant[0]].fused_add_norm])
@torch.no_grad()
def test_each_add_is_fused_with_a_norm_and_equals_stock(family, changes, monkeypatch):
    ours, stock = patched_and_stock(family, **changes)
    layers = decoder_layers(ours)
    assert fused_add_norm_obstacle(layers) is None
    sums = count_calls(monkeypatch, norm_ops, "fused_add_rms_norm")
    ids = torch.tensor(token_lists(5), device=DEVICE)
    got = run_backbone(ours, ForwardBatch(causal_attention, layer_runner=FusedAddNorm(layers)), input_ids=ids)
    torch.testing.assert_close(got.last_hidden_state, stock.model(ids).last_hidden_state, atol=1e-4, rtol=1e-4)
    blocks_per_layer = 1 if family == "nemotron_h" else 2
    assert len(sums) == blocks_per_layer * len(layers)


def test_layers_with_embeddings_of_their_own_keep_their_adds():
    ours, _ = patched_and_stock("gemma4_text", hidden_size_per_layer_input=16)
    assert "embeddings of their own" in fused_add_norm_obstacle(decoder_layers(ours))


@torch.no_grad()
def test_layers_that_share_keys_and_values_keep_their_own_attention_and_say_so(caplog):
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
    ours, stock = patched_and_stock("gemma4_text", **layers)
    assert [override_of(layer.self_attn) for layer in decoder_layers(ours)] == [fused_attention_forward, None, None]
    assert "not fused in the layers that share keys and values" in caplog.text
    ids = torch.tensor(token_lists(5), device=DEVICE)
    got = run_backbone(ours, ForwardBatch(causal_attention), input_ids=ids)
    torch.testing.assert_close(got.last_hidden_state, stock.model(ids).last_hidden_state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", [family for family in FAMILIES if SPECS[family].window_from_config])
def test_attention_keeps_to_the_configs_window(family):
    ours, stock = pair(tiny(family, sliding_window=4, use_sliding_window=True))
    assert probe(base_model(ours)).packing is None
    check_update(ours, stock)
    check_rollout(ours, stock)


@pytest.mark.parametrize(
    ("family", "norms"),
    [
        ("qwen3_5_moe_text", ["q_norm", "input_layernorm"]),
        ("minimax_m2", ["k_norm"]),
        ("deepseek_v3", ["kv_a_layernorm"]),
    ],
)
def test_trained_norms_get_stocks_gradients(family, norms):
    ours, stock = pair(tiny(family), lora(target_modules=["o_proj"], modules_to_save=norms))
    check_update(ours, stock)
    check_rollout(ours, stock)
