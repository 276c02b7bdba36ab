"""Every weight has a source, every stored tensor is accounted for, and a damaged file is named."""

import json
import os
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.published import PUBLISHED, modelopt_nvfp4, without_quantization, write_published, write_shards
from support.tiny import DEVICE, saved, tiny, token_lists

from trainer_ext import load_model
from trainer_ext.cli.main import main
from trainer_ext.errors import InputError
from trainer_ext.loading import model_files
from trainer_ext.loading.source import read_source

IDS = torch.tensor(token_lists(12), device=DEVICE)
FP8 = PUBLISHED["Qwen3-30B-A3B-FP8"]
LOADS = {
    "plain": (without_quantization(FP8), "auto"),
    "quantized on load": (without_quantization(FP8), "nvfp4"),
    "stored quantized": (FP8, "auto"),
}
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
LAYER = "model.layers.1"


def stored_tensors(folder):
    return {key: tensor.clone() for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def change_tensors(folder, drop=None, add=None):
    tensors = {key: tensor for key, tensor in stored_tensors(folder).items() if not (drop and key.startswith(drop))}
    write_shards(folder, tensors | (add or {}))


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drop": f"{LAYER}.mlp.experts."}, f"no tensor for {LAYER}.mlp.experts.down_proj"),
        ({"drop": f"{LAYER}.mlp.experts.3."}, f"expert 3 of {LAYER}.mlp.experts"),
        ({"drop": f"{LAYER}.self_attn.q_norm"}, f"no tensor for {LAYER}.self_attn.q_norm.weight"),
        ({"drop": "lm_head"}, "no tensor for lm_head.weight"),
        ({"add": {f"{LAYER}.self_attn.q_proj.bias": torch.ones(64)}}, f"no place for {LAYER}.self_attn.q_proj.bias"),
        ({"add": {f"{LAYER}.self_attn.q_proj.pre_quant_scale": torch.ones(160)}}, "no place for .*pre_quant_scale"),
        ({"add": {"model.layers.2.input_layernorm.weight": torch.ones(160)}}, "no place for model.layers.2"),
        ({"add": {"model.norm.weight": torch.ones(7)}}, r"model.norm.weight has the shape \[7\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_it_loads(load, change, message, tmp_path, monkeypatch):
    published, weight_format = LOADS[load]
    write_published(published, tmp_path)
    change_tensors(tmp_path, **change)
    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "from_pretrained", None)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path, weight_format=weight_format)


def test_a_pickled_checkpoint_is_held_to_the_same_rule(tmp_path):
    model = tiny("deepseek_v3")
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    bias = f"{LAYER}.mlp.gate.e_score_correction_bias"
    for tensors, message in (
        ({key: tensor for key, tensor in state.items() if key != bias}, f"no tensor for {bias}"),
        (state | {"model.extra.weight": torch.ones(1)}, "no place for model.extra.weight"),
        (state | {bias: torch.ones(3)}, f"{bias} has the shape"),
    ):
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        with pytest.raises(InputError, match=message):
            load_model(tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_model(tmp_path)(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    os.truncate(tmp_path / "pytorch_model.bin", 5000)
    with pytest.raises(InputError, match="cannot be read"):
        load_model(tmp_path)


def test_a_tied_head_needs_no_tensor_and_cannot_be_quantized(tmp_path):
    write_published("Gemma-4-26B-A4B-NVFP4", tmp_path)
    model = load_model(tmp_path)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    change_tensors(tmp_path, add=modelopt_nvfp4("lm_head.weight", model.lm_head.weight.shape)[0])
    with pytest.raises(InputError, match=r"lm_head\.weight is quantized and tied"):
        load_model(tmp_path)


def test_layers_that_share_their_keys_may_store_projections_of_their_own(tmp_path):
    gemma = PUBLISHED["gemma-4-26B-A4B"]
    text = gemma.config["text_config"] | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    write_published(replace(gemma, config=gemma.config | {"text_config": text}), tmp_path)
    change_json(tmp_path / "config.json", text_config=text | {"num_kv_shared_layers": 2})
    assert not hasattr(load_model(tmp_path).get_decoder().layers[3].self_attn, "k_proj")


def test_scales_without_a_scheme_are_refused(tmp_path):
    write_published(FP8, tmp_path)
    change_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(InputError, match=r"no place for .*weight_scale_inv"):
        load_model(tmp_path)


@pytest.mark.parametrize("load", ["plain", "stored quantized"])
def test_tensors_of_no_use_and_layers_that_the_user_drops_are_left_out(load, tmp_path):
    reference = write_published(LOADS[load][0], tmp_path)
    spare = ["v_head.summary.weight", "mtp.fc.weight", "visual.proj.weight", f"{LAYER}.self_attn.rotary_emb.inv_freq"]
    change_tensors(tmp_path, add={key: torch.ones(2) for key in spare})
    del reference.model.layers[1]
    ours = load_model(tmp_path, num_hidden_layers=1, dtype=torch.float32)
    torch.testing.assert_close(ours(IDS).logits, reference(IDS).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("weight_format", ["auto", "fp8"])
def test_a_key_mapping_and_a_variant_are_followed(weight_format, tmp_path):
    write_published(LOADS["plain"][0], tmp_path)
    expected = load_model(tmp_path, weight_format=weight_format)(IDS).logits
    write_shards(tmp_path, {key.replace("self_attn", "att"): value for key, value in stored_tensors(tmp_path).items()})
    (tmp_path / INDEX).rename(tmp_path / "model.safetensors.index.v2.json")
    ours = load_model(tmp_path, weight_format=weight_format, key_mapping={r"\.att\.": ".self_attn."}, variant="v2")
    assert torch.equal(ours(IDS).logits, expected)


def test_fp8_scales_stored_as_bytes_are_exponents(tmp_path):
    write_published("DeepSeek-V4-Flash", tmp_path)
    expected = load_model(tmp_path, use_kernels=False)(IDS).logits
    scales = {key: value.view(torch.uint8) for key, value in stored_tensors(tmp_path).items() if ".scale" in key}
    change_tensors(tmp_path, add=scales)
    assert torch.equal(load_model(tmp_path, use_kernels=False)(IDS).logits, expected)


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "Gemma-4-26B-A4B-NVFP4", "gpt-oss-20b"])
def test_a_stored_tensor_dequantizes_without_its_parameter(name, tmp_path):
    reference = write_published(name, tmp_path)
    source = read_source(str(tmp_path))
    checkpoint = source.checkpoint()
    found = checkpoint.locate_parameters(reference)
    down = next(name for name in found if name.endswith("experts.down_proj"))
    values = torch.stack([checkpoint.dequantize(stored.key, source.scheme) for stored in found[down]])
    expected = reference.get_parameter(down).cpu()
    torch.testing.assert_close(values[0].mT if name == "gpt-oss-20b" else values, expected)
    assert checkpoint.scale_keys().isdisjoint(stored.key for sources in found.values() for stored in sources)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda path: os.truncate(path, 20000), "cut short"),
        (SHARD, lambda path: path.write_bytes(b""), "cut short"),
        (SHARD, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "git lfs pull"),
        (SHARD, lambda path: path.unlink(), "cannot be read"),
        (INDEX, lambda path: os.truncate(path, 100), "as JSON"),
        (INDEX, lambda path: path.write_text("{}"), "weight_map"),
        (INDEX, lambda path: change_json(path, weight_map={"a": 1}), "weight_map"),
        (INDEX, lambda path: change_json(path, metadata=None), "metadata"),
        (INDEX, lambda path: change_json(path, weight_map={"a": "../other.safetensors"}), "cannot be read"),
        ("config.json", lambda path: path.write_text("[]"), "JSON object"),
        ("config.json", lambda path: path.write_text("[" * 10**5), "as JSON"),
        ("config.json", lambda path: path.write_text('{"a":' * 50 + "1" + "}" * 50), "nested more than 32"),
        ("config.json", lambda path: change_json(path, num_hidden_layers=10**9), "limit is 1024"),
        ("config.json", lambda path: change_json(path, text_config={"num_experts": 10**9}), "limit is 65536"),
        ("config.json", lambda path: os.truncate(path, model_files.MAX_JSON_BYTES + 1), "larger than 256 MiB"),
        ("hf_quant_config.json", lambda path: path.write_text("{"), "as JSON"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message, tmp_path):
    write_published(LOADS["plain"][0], tmp_path)
    damage(tmp_path / file)
    with pytest.raises(InputError, match=message) as caught:
        load_model(tmp_path)
    assert str(tmp_path / file) in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_size": -1}, "negative"),
        ({"hidden_act": "unheard"}, "unheard"),
        ({"vocab_size": 10**12}, r"lm_head.weight has the shape \[96, 160\]"),
        ({"num_experts_per_tok": 10**6}, "1000000 of 4 experts"),
        ({"model_type": "unheard", "architectures": ["Unheard"]}, "unheard"),
        ({"model_type": [], "architectures": 3}, "config of the model"),
        ({"quantization_config": "fp8"}, "quantization_config|config of the model"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": [1]}}, "malformed"),
        ({"quantization_config": {"quantization": 4}}, "malformed"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "blocks of"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [10**12, 1]}}, "blocks of"),
    ],
)
def test_a_senseless_config_gets_one_message(changes, message, tmp_path):
    write_published(FP8, tmp_path)
    change_json(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_doctor_refuses_a_malformed_list_of_layers(tmp_path, capsys):
    saved(tmp_path)
    change_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "ignore": ["re:("]})
    assert main(["doctor", "--model", str(tmp_path)]) == 2
    assert "malformed" in capsys.readouterr().err
