"""Layers whose weight a model reads itself, around their forward: they stay float, and their adapter counts."""

import copy
import sys

import pytest
import torch
from peft import LoraConfig
from support.parity import check_logits_and_gradients, with_adapter_of
from support.published import write_published
from support.tiny import tiny

from trainer_ext import load_model
from trainer_ext.errors import InputError

GRANITE_HYBRID = {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "num_local_experts": 4,
    "shared_intermediate_size": 32,
}


def use_fused_mamba(monkeypatch, model):
    """Stand in for the fused kernel: like it, project with the weight that the mixer hands over. Counts the calls."""
    calls = []

    def fused(projected, *_, outproj_weight, outproj_bias, **__):
        calls.append(outproj_weight)
        return torch.nn.functional.linear(projected[..., : outproj_weight.shape[1]], outproj_weight, outproj_bias)

    monkeypatch.setattr(sys.modules[type(model).__module__], "mamba2_split_conv1d_scan_combined", fused)
    return calls


def test_quantized_nemotron_trains_through_the_fused_mamba_kernel(tmp_path, monkeypatch):
    reference = write_published("NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4", tmp_path)
    calls = use_fused_mamba(monkeypatch, reference)
    options = {"dtype": torch.float32, "use_kernels": False, "use_cache": False}
    ours = load_model(tmp_path, LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear"), **options)
    reference.config.use_cache = False
    check_logits_and_gradients(ours.train(), with_adapter_of(ours, reference).train())
    assert len(calls) == 4


def test_a_mixer_that_is_quantized_on_load_hands_the_kernel_floats(monkeypatch):
    model = tiny("nemotron_h", use_cache=False)
    weight = model.model.layers[0].mixer.out_proj.weight.clone()
    calls = use_fused_mamba(monkeypatch, model)
    load_model(model, weight_format="fp8").train()(torch.tensor([[5, 6]], device=model.device))
    assert torch.equal(*calls, weight)


@pytest.mark.parametrize(
    ("family", "sizes", "target"),
    [
        ("granitemoehybrid", GRANITE_HYBRID, "out_proj"),
        ("jamba", {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}, "dt_proj"),
    ],
)
def test_an_adapter_on_such_a_layer_is_not_skipped(family, sizes, target, monkeypatch):
    base = tiny(family, use_cache=False, **sizes)
    if target == "out_proj":
        use_fused_mamba(monkeypatch, base)
    stock = copy.deepcopy(base)
    ours = load_model(base, LoraConfig(r=2, init_lora_weights=False, target_modules=[target])).train()
    merged = with_adapter_of(ours, stock).merge_and_unload().train().requires_grad_()
    ids = torch.tensor([[5, 6, 7, 8]], device=base.device)
    outputs = [model(input_ids=ids, labels=ids) for model in (ours, merged)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=1e-5, rtol=1e-4)
    for output in outputs:
        output.loss.backward()
    layer = getattr(base.model.layers[0].mamba, target)
    weight_grad = getattr(merged.model.layers[0].mamba, target).weight.grad
    expected = layer.scaling["default"] * weight_grad @ layer.lora_A["default"].weight.T
    torch.testing.assert_close(layer.lora_B["default"].weight.grad, expected, atol=1e-9, rtol=1e-2)


def test_dora_on_such_a_layer_is_refused():
    with pytest.raises(InputError, match="only plain LoRA"):
        load_model(tiny("granitemoehybrid", **GRANITE_HYBRID), LoraConfig(target_modules=["out_proj"], use_dora=True))
