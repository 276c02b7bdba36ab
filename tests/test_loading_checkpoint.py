"""Reading quantized checkpoints, as they are published and when they are damaged."""

import json

import pytest
import torch
import transformers
from support.checkpoints import (
    BLOCK_FP8,
    E4M3,
    EXPERT,
    WIDE,
    assert_trains_like,
    block_fp8,
    edit_config,
    write,
    write_shards,
)
from support.published import gpt_oss_mxfp4, modelopt_nvfp4
from support.tiny import (
    lora,
    saved,
    tiny,
)

from trainer_ext import load_model


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_block_fp8_as_published(tmp_path, family):
    tensors, reference = write(tmp_path, tiny(family, **WIDE), block_fp8, BLOCK_FP8)
    held = assert_trains_like(tmp_path, reference)
    assert not any("0.self_attn" in name for name in held) and any("1.self_attn" in name for name in held)
    gate_up = next(weight for name, weight in held.items() if "layers.1." in name and "gate_up" in name)
    assert torch.equal(gate_up.data[2, 192:].cpu(), tensors[f"{EXPERT}.weight"].view(torch.uint8))
    assert torch.equal(gate_up.scale[2, 2:].cpu(), tensors[f"{EXPERT}.weight_scale_inv"].float())


@pytest.mark.parametrize("own_file", [False, True])
def test_modelopt_nvfp4_as_published(tmp_path, own_file):
    config = None if own_file else {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors, reference = write(tmp_path, tiny(), modelopt_nvfp4, config)
    if own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    held = assert_trains_like(tmp_path, reference)
    gate_up = next(weight for name, weight in held.items() if "layers.1." in name and "gate_up" in name)
    assert torch.equal(gate_up.data[2, 48:].cpu(), tensors[f"{EXPERT}.weight"])
    assert gate_up.global_scale[2, 0] != gate_up.global_scale[2, 1].item() == tensors[f"{EXPERT}.weight_scale_2"].item()


def test_ungated_nvfp4_experts_of_nemotron(tmp_path):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    _, reference = write(tmp_path, tiny("nemotron_h"), modelopt_nvfp4, config, lambda key: "proj" in key)
    held = assert_trains_like(tmp_path, reference, lora(target_parameters=["experts.up_proj", "experts.down_proj"]))
    assert any(name.endswith("up_proj") for name in held)


def test_mxfp4_of_gpt_oss_as_published(tmp_path):
    _, reference = write(
        tmp_path, tiny("gpt_oss"), gpt_oss_mxfp4, {"quant_method": "mxfp4"}, lambda key: key.endswith("_proj")
    )
    assert len(assert_trains_like(tmp_path, reference)) == 4


def test_a_quantized_head_and_router_are_dequantized_with_a_log_line(tmp_path, caplog):
    _, reference = write(tmp_path, tiny(), block_fp8, BLOCK_FP8, lambda key: "embed" not in key)
    assert_trains_like(tmp_path, reference)
    assert (
        "lm_head.weight is dequantized" in caplog.text
        and "model.layers.*.mlp.gate.weight is dequantized" in caplog.text
    )


def test_bf16_dequantizes_and_says_so(tmp_path, caplog):
    _, reference = write(tmp_path, tiny(), block_fp8, BLOCK_FP8)
    torch.testing.assert_close(load_model(tmp_path, weight_format="bf16").state_dict(), reference.state_dict())
    assert "is dequantized" in caplog.text
    with pytest.raises(ValueError, match="already quantized"):
        load_model(tmp_path, weight_format="nvfp4")


@pytest.mark.parametrize(
    ("store", "key", "change", "message"),
    [
        (block_fp8, "weight_scale_inv", None, "no {}"),
        (block_fp8, "weight_scale_inv", lambda s: s[:1], "{} has the shape"),
        (block_fp8, "weight_scale_inv", lambda s: s / 0, "{} holds a scale that is not finite"),
        (block_fp8, "weight", lambda w: w.float(), "no place for {}_scale_inv"),
        (block_fp8, "weight", None, "expert 2 of"),
        (block_fp8, "weight", lambda w: w[1:], "{} has the shape"),
        (modelopt_nvfp4, "weight_scale_2", None, "no {}"),
        (modelopt_nvfp4, "weight_scale", lambda s: s[:, 1:], "{} has the shape"),
        (
            modelopt_nvfp4,
            "weight_scale",
            lambda s: (s.float() * torch.nan).to(E4M3),
            "{} holds a scale that is not finite",
        ),
        (modelopt_nvfp4, "weight_scale_2", lambda s: s * torch.nan, "{} holds a scale that is not finite"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_tensor(tmp_path, store, key, change, message):
    config = BLOCK_FP8 if store is block_fp8 else {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors, _ = write(tmp_path, tiny(**WIDE), store, config)
    damaged = tensors.pop(key := f"{EXPERT}.{key}")
    write_shards(tmp_path, tensors | ({key: change(damaged).contiguous()} if change else {}))
    with pytest.raises(ValueError, match=message.format(key)):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"quant_method": "awq"}, {}, "scheme, awq,"),
        ({**BLOCK_FP8, "fmt": "e5m2"}, {}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}},
            {},
            "int4",
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {}, "weight_format=nvfp4"),
        (None, {"load_in_4bit": True}, "load_in_4bit.*weight_format=nvfp4"),
        (None, {"load_in_8bit": True}, "weight_format=fp8"),
        (None, {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}, "weight_format=nvfp4"),
    ],
)
def test_other_schemes_are_refused_before_loading(tmp_path, config, options, message):
    edit_config(saved(tmp_path), quantization_config=config)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, **options)
