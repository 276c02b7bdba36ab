"""Quantized checkpoints, and quantizing on load."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.parity import check_logits_and_gradients
from support.tiny import (
    DEVICE,
    adapter_weights,
    even_share,
    exchanges,
    forward_logprobs,
    logged,
    lora,
    pair,
    prompts,
    saved,
    settings,
    tiny,
    token_lists,
    tokenizer,
)  # fmt: skip

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, generate, load_model
from trainer_ext.kernels.quant.quant_ref import dequantize
from trainer_ext.layers.quantized_tensor import QuantizedTensor

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
IDS = torch.tensor(token_lists(12, 12), device=DEVICE)
WIDE = {"hidden_size": 160, "moe_intermediate_size": 192}
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def nibbles(*shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), E2M1[codes]


def block_fp8(key, shape):
    """Random stored tensors for one weight, and the values that the format's description gives them."""
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    scale = ((0.5 + torch.rand(-(-shape[0] // 128), -(-shape[1] // 128))) * 7e-4).bfloat16()
    values = codes.float() * scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    return {key: codes, f"{key}_scale_inv": scale}, values


def modelopt_nvfp4(key, shape):
    (codes, values), overall = nibbles(*shape), (0.5 + torch.rand(())) * 2e-4
    scale = (50 + 200 * torch.rand(shape[0], shape[1] // 16)).to(E4M3)
    stored = {
        key: codes,
        f"{key}_scale": scale,
        f"{key}_scale_2": overall,
        key.replace("weight", "input_scale"): overall + 1,
    }
    return stored, values * scale.float().repeat_interleave(16, 1) * overall


def mxfp4(key, shape):
    count, inputs, outputs = shape
    (codes, values), scale = (
        nibbles(count, outputs, inputs // 32, 32),
        torch.randint(120, 123, (count, outputs, inputs // 32)),
    )
    values = (values * 2.0 ** (scale[..., None] - 127)).flatten(2).mT.contiguous()
    return {f"{key}_blocks": codes, f"{key}_scales": scale.to(torch.uint8)}, values


def write(folder, model, store, config, chosen=lambda key: "proj" in key and "0.self_attn" not in key):
    """A checkpoint in two shards that split a layer's experts, and a float model of the same values."""
    saved(folder, model)
    floats, tensors = load_file(folder / "model.safetensors"), {}
    for key, value in floats.items():
        stored, floats[key] = store(key, value.shape) if chosen(key) and value.ndim > 1 else ({key: value}, value)
        tensors |= stored
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", use_kernels=False
    )
    reference = copy.deepcopy(reference).to(DEVICE)
    (folder / "model.safetensors").unlink()
    write_shards(folder, tensors)
    edit_config(folder, quantization_config=config)
    return tensors, reference


def write_shards(folder, tensors):
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for name in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def assert_trains_like(folder, reference, config=None):
    config = config or lora(target_modules=["o_proj"])
    _, stock = pair(reference, config)
    ours = load_model(folder, config, use_kernels=False)
    ours.load_state_dict(adapter_weights(stock), strict=False)
    check_logits_and_gradients(ours, stock)
    (prompt,) = token_lists(9)
    out = generate(ours, [prompt], max_new_tokens=5)
    wanted = forward_logprobs(stock, prompt, out.completion_ids[0])
    torch.testing.assert_close(torch.tensor(out.logprobs[0]), wanted, atol=3e-4, rtol=0)
    return {name: p.stored for name, p in ours.named_parameters() if isinstance(p, QuantizedTensor)}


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


def test_a_quantized_head_and_router_are_decoded_with_a_log_line(tmp_path, caplog):
    _, reference = write(tmp_path, tiny(), block_fp8, BLOCK_FP8, lambda key: "embed" not in key)
    assert_trains_like(tmp_path, reference)
    assert "lm_head.weight is decoded" in caplog.text and "model.layers.*.mlp.gate.weight is decoded" in caplog.text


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
