"""Quantized checkpoints, and quantizing on load."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from support.checkpoints import (
    BLOCK_FP8,
    E4M3,
    EXPERT,
    WIDE,
    assert_trains_like,
    block_fp8,
    edit_config,
    modelopt_nvfp4,
    mxfp4,
    write,
    write_shards,
)
from support.parity import check_logits_and_gradients
from support.tiny import (
    DEVICE,
    adapter_weights,
    even_share,
    exchanges,
    logged,
    lora,
    prompts,
    saved,
    settings,
    tiny,
    token_lists,
    tokenizer,
)

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, load_model
from trainer_ext.kernels.quant.quant_ref import dequantize
from trainer_ext.layers.quantized_tensor import QuantizedTensor

IDS = torch.tensor(token_lists(12, 12), device=DEVICE)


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
    _, reference = write(tmp_path, tiny("gpt_oss"), mxfp4, {"quant_method": "mxfp4"}, lambda key: key.endswith("_proj"))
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
    [(block_fp8, "weight_scale_inv", None, "no {}"),
     (block_fp8, "weight_scale_inv", lambda s: s[:1], "{} has the shape"),
     (block_fp8, "weight_scale_inv", lambda s: s / 0, "{} holds a scale that is not finite"),
     (block_fp8, "weight", lambda w: w.float(), "no place for {}_scale_inv"),
     (block_fp8, "weight", None, "expert 2 of"),
     (block_fp8, "weight", lambda w: w[1:], "{} has the shape"), (modelopt_nvfp4, "weight_scale_2", None, "no {}"),
     (modelopt_nvfp4, "weight_scale", lambda s: s[:, 1:], "{} has the shape"),
     (modelopt_nvfp4, "weight_scale", lambda s: (s.float() * torch.nan).to(E4M3),
      "{} holds a scale that is not finite"),
     (modelopt_nvfp4, "weight_scale_2", lambda s: s * torch.nan, "{} holds a scale that is not finite")],
)  # fmt: skip
def test_a_damaged_checkpoint_is_refused_by_tensor(tmp_path, store, key, change, message):
    config = BLOCK_FP8 if store is block_fp8 else {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors, _ = write(tmp_path, tiny(**WIDE), store, config)
    damaged = tensors.pop(key := f"{EXPERT}.{key}")
    write_shards(tmp_path, tensors | ({key: change(damaged).contiguous()} if change else {}))
    with pytest.raises(ValueError, match=message.format(key)):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [({"quant_method": "awq"}, {}, "scheme, awq,"), ({**BLOCK_FP8, "fmt": "e5m2"}, {}, "e5m2"),
     ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
     ({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "int", "num_bits": 4}}}},
      {}, "int4"),
     ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {}, "weight_format=nvfp4"),
     (None, {"load_in_4bit": True}, "load_in_4bit.*weight_format=nvfp4"),
     (None, {"load_in_8bit": True}, "weight_format=fp8"),
     (None, {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}, "weight_format=nvfp4")],
)  # fmt: skip
def test_other_schemes_are_refused_before_loading(tmp_path, config, options, message):
    edit_config(saved(tmp_path), quantization_config=config)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path, **options)


def decoded_copy(model, family):
    plain = tiny(family, intermediate_size=96, moe_intermediate_size=96)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, QuantizedTensor):
            stack = torch.stack([dequantize(parameter.stored, e) for e in range(len(parameter.stored.data))])
            target = plain.get_parameter(name)
            stack = (stack.mT if family == "gpt_oss" and target.ndim == 3 else stack).reshape(target.shape)
            assert (stack - target).norm() < {"fp8": 0.03}.get(parameter.stored.format, 0.14) * target.norm()
            target.data = stack.contiguous()
    return plain


@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", "fp8"), ("qwen3_moe", "nvfp4"), ("mixtral", "mxfp4"), ("granitemoe", "fp8"), ("gpt_oss", "nvfp4")],
)
def test_a_checkpoint_and_a_model_quantize_alike(tmp_path, family, format):
    model = tiny(family, intermediate_size=96, moe_intermediate_size=96)
    from_files = load_model(saved(tmp_path, model, max_shard_size="100KB"), weight_format=format)
    in_memory = load_model(model, weight_format=format)
    assert sum(isinstance(p, QuantizedTensor) for p in in_memory.parameters()) == 12
    torch.testing.assert_close(from_files(IDS).logits, in_memory(IDS).logits)
    check_logits_and_gradients(
        *(load_model(m, lora()) for m in (from_files, decoded_copy(in_memory, family)) if torch.manual_seed(0))
    )


@pytest.mark.parametrize(("format", "rounded"), [("fp8", False), ("fp8", True), ("nvfp4", None)])
def test_training_saving_and_reloading(tmp_path, format, rounded):
    folder = saved(tmp_path / "model")
    chosen = {"weight_format": format, "fp8_activations": rounded, "save_strategy": "steps", "save_steps": 2}
    sft = SFTTrainer(
        folder, SFTConfig(**settings(tmp_path, max_steps=4, **chosen)), None, exchanges(4), peft_config=lora()
    )
    sft.train()
    assert logged(sft, "loss")[-1] < logged(sft, "loss")[0]
    sft.save_model(tmp_path / "adapter")
    assert all(
        value.dtype == torch.float32 for value in load_file(tmp_path / "adapter/adapter_model.safetensors").values()
    )
    model = load_model(folder, adapter=tmp_path / "adapter", weight_format=format, fp8_activations=rounded)
    assert torch.equal(model(IDS).logits, sft.model.eval()(IDS).logits)
    torch.testing.assert_close(
        adapter_weights(PeftModel.from_pretrained(tiny(), tmp_path / "adapter")), adapter_weights(model)
    )

    config = GRPOConfig(**settings(tmp_path, max_steps=2), num_generations=2, max_completion_length=6, beta=0.1)
    grpo = GRPOTrainer(model, even_share, config, prompts(), processing_class=tokenizer())
    grpo.train()
    assert max(logged(grpo, "mismatch/kl")) < (1e-3 if rounded else 1e-8)
    assert all(p.fp8_activations == bool(rounded) for p in model.parameters() if isinstance(p, QuantizedTensor))
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()


def test_quantized_weights_do_not_train_or_save_without_lora(tmp_path):
    with pytest.raises(ValueError, match="only with LoRA"):
        SFTTrainer(tiny(), SFTConfig(**settings(tmp_path, weight_format="fp8")), None, exchanges(), None, tokenizer())
    with pytest.raises(ValueError, match="not serializable"):
        load_model(tiny(), weight_format="fp8").save_pretrained(tmp_path)
