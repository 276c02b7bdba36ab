"""PEFT's options on our layers, and saved adapters."""

import copy
import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.parity import check_logits_and_gradients
from support.tiny import DEVICE, adapter_weights, lora, pair, saved, stock_greedy, tiny, token_lists

from trainer_ext import generate, load_model

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
IDS = torch.tensor(token_lists(11, 11), device=DEVICE)


def assert_same_logits(first, second):
    with torch.no_grad():
        torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": SEVEN, "target_parameters": None},
        {"target_modules": "all-linear", "target_parameters": None},
        {"use_rslora": True},
        {"target_parameters": ["experts.down_proj"]},
        {"target_parameters": ["experts.gate_up_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"rank_pattern": {"down_proj": 40}},
        {"target_parameters": None, "use_dora": True},
    ],
    ids=lambda options: str(next(iter(options.items())))[:45],
)
def test_options_mean_what_they_mean_in_peft(options):
    torch.manual_seed(1)
    base = tiny()
    stock = copy.deepcopy(base)
    torch.manual_seed(1)
    ours = load_model(base, lora(**options))
    torch.manual_seed(1)
    stock = get_peft_model(stock, lora(**options))
    check_logits_and_gradients(ours, stock)
    (prompt,) = token_lists(8)
    assert generate(ours, [prompt], max_new_tokens=8).completion_ids == [stock_greedy(stock, prompt, 8)]
    assert_same_logits(ours.merge_and_unload(), stock.merge_and_unload())


def test_the_seven_names_reach_the_experts_where_peft_skips_them():
    model = load_model(tiny("granitemoe"), LoraConfig(r=2, target_modules=SEVEN))
    assert sum("experts" in name for name in adapter_weights(model)) == 8


def test_several_adapters():
    models = pair()
    for model in models:
        torch.manual_seed(5)
        model.add_adapter("other", lora(r=3, lora_alpha=7))
    (prompt,) = token_lists(8)
    for active in (["other"], ["default", "other"], ["default"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_same_logits(*models)
        assert generate(models[0], [prompt], max_new_tokens=8).completion_ids == [stock_greedy(models[1], prompt, 8)]


def test_dropout_applies_to_the_dense_layers_and_the_adapter_opens_in_stock_peft(tmp_path, caplog):
    model = load_model(tiny(), lora(lora_dropout=0.5)).train()
    assert caplog.text.count("The experts have no dropout") == 1
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    model.save_pretrained(tmp_path)
    assert_same_logits(model.eval(), PeftModel.from_pretrained(tiny(), tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "qkv"]}, "'qkv' matches nothing"),
        ({"use_dora": True}, "use_dora"),
        ({"target_parameters": ["experts.w9"]}, "experts.w9"),
        ({"target_modules": "x("}, "x\\("),
        ({"r": 0}, "rank"),
    ],
)
def test_a_bad_config_is_refused_before_the_weights_load(tmp_path, options, message):
    folder = saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load_model(folder, lora(**options))


def save_as_peft_0_18(model, folder, version):
    """There, A took a stack's second dimension and B gave its third, whatever they meant."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
        a, b = tensors[key].view(4, 2, -1), tensors[key.replace("_A", "_B")].view(-1, 2, 4)
        tensors[key] = torch.einsum("ore->ero", b).reshape(8, -1).contiguous()
        tensors[key.replace("_A", "_B")] = torch.einsum("eri->ire", a).reshape(-1, 8).contiguous()
    save_file(tensors, folder / "adapter_model.safetensors")
    set_version(folder, version)


def set_version(folder, version):
    config = json.loads((folder / "adapter_config.json").read_text())
    del config["peft_version"]
    (folder / "adapter_config.json").write_text(json.dumps(config | ({"peft_version": version} if version else {})))


@pytest.mark.parametrize("width", [48, 32, 64])
@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", None])
def test_adapters_of_older_peft_are_turned(tmp_path, width, version):
    model = load_model(tiny(moe_intermediate_size=width), lora())
    save_as_peft_0_18(model, tmp_path, version)
    again = load_model(tiny(moe_intermediate_size=width), adapter=tmp_path)
    assert_same_logits(model, again)
    again.save_pretrained(tmp_path / "again")
    assert_same_logits(model, load_model(tiny(moe_intermediate_size=width), adapter=tmp_path / "again"))


def test_an_orientation_is_never_guessed(tmp_path):
    square = load_model(tiny(moe_intermediate_size=64), lora(target_parameters=["experts.down_proj"]))
    square.save_pretrained(tmp_path / "square")
    set_version(tmp_path / "square", None)
    with pytest.raises(ValueError, match=r"which way round .*experts\.lora_A"):
        load_model(tiny(moe_intermediate_size=64), adapter=tmp_path / "square")
    save_as_peft_0_18(load_model(tiny(), lora()), tmp_path, "0.22.0")
    with pytest.raises(ValueError, match="which way round"):
        load_model(tiny(), adapter=tmp_path)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    load_model(tiny(), lora()).save_pretrained(tmp_path)
    for base, message in (
        (tiny(num_hidden_layers=1), "no place for"),
        (tiny(num_hidden_layers=3), "lacks"),
        (tiny(num_experts=6), "size mismatch"),
    ):
        with pytest.raises(ValueError, match=message):
            load_model(base, adapter=tmp_path)
    with pytest.raises(ValueError, match="no adapter at"):
        load_model(tiny(), adapter=tmp_path / "nothing")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="cannot be read"):
        load_model(tiny(), adapter=tmp_path)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_an_older_adapter_whose_mlp_names_never_reached_the_experts(tmp_path, family):
    dense = [name for name, _ in tiny(family).named_modules() if name.endswith(tuple(SEVEN))]
    stock = get_peft_model(tiny(family), lora(target_modules=set(dense), target_parameters=None))
    stock.save_pretrained(tmp_path)
    assert not any(".experts." in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    edit_config(tmp_path, target_modules=SEVEN, target_parameters=None, peft_version="0.18.1")
    again = load_model(tiny(family), adapter=tmp_path)
    assert_same_logits(again, stock)
    again.save_pretrained(tmp_path / "again")
    assert_same_logits(load_model(tiny(family), adapter=tmp_path / "again"), stock)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 10**6}, "from 1 to 4096"),
        ({"r": 4096}, "the rank 4096, and its tensors have 2"),
        ({"rank_pattern": {"down_proj": 4096}}, "down_proj the rank 4096"),
        ({"alpha_pattern": {"x(": 1}}, "not valid"),
    ],
)
def test_a_rank_that_the_tensors_lack_is_refused_before_it_is_allocated(tmp_path, monkeypatch, changes, message):
    load_model(tiny(), lora()).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    monkeypatch.setattr("trainer_ext.loading.adapters.get_peft_model", None)
    with pytest.raises(ValueError, match=message):
        load_model(tiny(), adapter=tmp_path)


def test_patterns_that_name_each_expert_are_not_tried_one_by_one(tmp_path, monkeypatch):
    count, tensors, ranks, alphas = 64, {}, {}, {}
    expected = tiny(num_experts=count, num_hidden_layers=1)
    for expert in range(count):
        name, rank = f"model.layers.0.mlp.experts.{expert}.down_proj", 1 + expert % 3
        a, b = 0.3 * torch.randn(rank, 48), 0.3 * torch.randn(64, rank)
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        ranks[name], alphas[f"^{re.escape(name)}"] = rank, expert % 5
        expected.model.layers[0].mlp.experts.down_proj.data[expert] += (b @ a * (expert % 5) / rank).to(DEVICE)
    LoraConfig(target_modules=["down_proj"], rank_pattern=ranks, alpha_pattern=alphas).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    base, patterns, compile_pattern = tiny(num_experts=count, num_hidden_layers=1), [], re._compile
    monkeypatch.setattr(re, "_compile", lambda *given: patterns.append(str(given[0])) or compile_pattern(*given))
    assert_same_logits(load_model(base, adapter=tmp_path), expected)
    assert not any(re.search(r"experts\\?\.\d", pattern) for pattern in list(patterns))
