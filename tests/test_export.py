"""`trainer-ext export`, and reading back what it writes."""

import copy
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from test_quantised import BLOCK_FP8, WIDE, block_fp8, modelopt_nvfp4, mxfp4, write
from tiny import DEVICE, FAMILIES, lora, pair, saved, tiny, token_lists
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from trainer_ext import load_model
from trainer_ext.cli import main
from trainer_ext.export import merged

IDS = torch.tensor(token_lists(12, 12), device=DEVICE)
EVERYWHERE = LoraConfig(r=2, lora_alpha=3, init_lora_weights=False)


def adapted(folder, model=None, config=EVERYWHERE, **options):
    """A base and an adapter on disk, and stock PEFT's model of the two."""
    model = model or tiny()
    model.generation_config.update(do_sample=True, temperature=0.37)
    if not (folder / "base").exists():
        saved(folder / "base", model, **options)
    ours, stock = pair(model, copy.deepcopy(config))
    ours.peft_config["default"].base_model_name_or_path = str(folder / "base")
    ours.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return stock.eval()


def export(folder, to, output="out"):
    return main(["export", "--adapter", str(folder / "adapter"), "--to", to, "--output", str(folder / output)])


def assert_same_logits(model, expected):
    torch.testing.assert_close(model.to(DEVICE)(IDS).logits, expected(IDS).logits, atol=3e-4, rtol=1e-4)


def stock_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", use_kernels=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_exports_equal_base_plus_adapter(family, tmp_path, monkeypatch):
    monkeypatch.setattr(merged, "SHARD_BYTES", 120_000)
    stock = adapted(tmp_path, tiny(family), max_shard_size=40_000)
    assert export(tmp_path, "merged") == export(tmp_path, "vllm", "served") == 0
    assert_same_logits(stock_model(tmp_path / "out"), stock)
    assert_same_logits(load_model(tmp_path / "base", adapter=tmp_path / "served", use_kernels=False), stock)
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 1 and all(len(s) == 1 or sum(t.nbytes for t in s.values()) <= 120_000 for s in shards)
    assert GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.37
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize(
    ("options", "served"),
    [({"use_rslora": True, "rank_pattern": {"down_proj": 5}}, True),
     ({"target_parameters": ["experts.down_proj"]}, True),
     ({"modules_to_save": ["lm_head"]}, False), ({"target_parameters": None, "use_dora": True}, False),
     ({"target_modules": ["embed_tokens"]}, False)],
)  # fmt: skip
def test_peft_options_with_a_tied_head(tmp_path, options, served, capsys):
    stock = adapted(tmp_path, tiny(tie_word_embeddings=True), lora(**options))
    assert export(tmp_path, "merged") == 0
    assert_same_logits(stock_model(tmp_path / "out"), stock)
    if served:
        assert export(tmp_path, "vllm", "served") == 0
        assert_same_logits(load_model(tmp_path / "base", adapter=tmp_path / "served"), stock)
    else:
        assert export(tmp_path, "vllm", "served") == 2 and "erge" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "sizes", "store", "config", "chosen"),
    [("qwen3_moe", WIDE, block_fp8, BLOCK_FP8, "proj"),
     ("qwen3_moe", {}, modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "proj"),
     ("gpt_oss", {}, mxfp4, {"quant_method": "mxfp4"}, "experts")],
    ids=["fp8", "nvfp4", "mxfp4"],
)  # fmt: skip
def test_a_quantised_base_merges_unquantised(tmp_path, family, sizes, store, config, chosen, caplog):
    _, reference = write(
        tmp_path / "base", tiny(family, **sizes), store, config, lambda k: chosen in k and "bias" not in k
    )
    stock = adapted(tmp_path, reference)
    assert export(tmp_path, "merged") == 0
    assert "quantising again can erase the adapter" in caplog.text
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_same_logits(stock_model(tmp_path / "out"), stock)


@pytest.mark.parametrize("to", ["merged", "vllm"])
def test_nothing_is_overwritten_or_left_half_written(tmp_path, to, capsys, monkeypatch):
    adapted(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert export(tmp_path, to, "adapter") == export(tmp_path, to, "base") == 2
    assert "overwrites nothing" in capsys.readouterr().err
    monkeypatch.setattr(f"trainer_ext.export.{to}.save_file", MagicMock(side_effect=OSError("No space left")))
    assert export(tmp_path, to) == 2 and "No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert {path.name for path in tmp_path.iterdir()} == {"base", "adapter"}


@pytest.mark.parametrize("to", ["merged", "vllm"])
def test_an_unused_adapter_tensor_is_an_error(tmp_path, to, capsys):
    adapted(tmp_path)
    path, key = (
        tmp_path / "adapter/adapter_model.safetensors",
        "base_model.model.model.layers.7.mlp.experts.lora_A.weight",
    )
    save_file({**load_file(path), key: torch.ones(8, 48)}, path)
    assert export(tmp_path, to) == 2 and "layers.7.mlp.experts" in capsys.readouterr().err


@pytest.fixture
def vllm(monkeypatch):
    """vLLM's own adapter-loading files, with the rest of the engine mocked: it needs a GPU build to import."""
    if not (source := os.environ.get("VLLM_SOURCE")):
        pytest.skip("needs VLLM_SOURCE, the folder of an unpacked vLLM wheel")
    real = "peft_helper", "lora_weights", "utils", "lora_model", "model_manager"
    folder = Path(source, "vllm/lora")
    lines = [line.split() for name in real for line in (folder / f"{name}.py").read_text().splitlines()]
    for name in {line[1] for line in lines if line[:1] == ["from"] and line[1].startswith("vllm")} | {"vllm"}:
        if name.removeprefix("vllm.lora.") not in real:
            stub = MagicMock(PIN_MEMORY=False, SupportsLoRA=type("SupportsLoRA", (), {}), LRUCache=dict)
            monkeypatch.setitem(sys.modules, name, stub)
    monkeypatch.setitem(sys.modules, "vllm.lora", package := ModuleType("vllm.lora"))
    package.__path__ = [str(folder)]
    yield SimpleNamespace(**{name: importlib.import_module(f"vllm.lora.{name}") for name in real})
    for name in real:
        del sys.modules[f"vllm.lora.{name}"]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "mixtral", "gpt_oss"])
def test_vllms_loader_finds_the_same_change_to_each_expert(tmp_path, family, vllm):
    stock, folder = adapted(tmp_path, tiny(family)).cpu(), str(tmp_path / "out")
    assert export(tmp_path, "vllm") == 0
    outer = stock.base_model.model.model.layers[1].mlp.experts
    count, names = (
        outer.num_experts,
        ("w1", "w2", "w3") if family == "mixtral" else ("gate_proj", "down_proj", "up_proj"),
    )
    per_expert = [f"experts.{expert}.{name}" for expert in range(count) for name in names]
    dense = {name.split(".")[-1] for name, _ in stock.named_modules() if "proj" in name.split(".")[-1]}
    helper = vllm.peft_helper.PEFTHelper.from_local_dir(folder, None)
    helper.validate_legal(SimpleNamespace(max_lora_rank=8))
    expected = dense | set(["experts"] if family == "gpt_oss" else per_expert)
    loaded = vllm.lora_model.LoRAModel.from_local_checkpoint(folder, expected, helper, device="cpu")
    block = f"model.layers.1.{'block_sparse_moe' if family == 'mixtral' else 'mlp'}"
    if family == "gpt_oss":
        manager = SimpleNamespace(_is_3d_moe_model=True, _get_lora_layer_weights=lambda m, name: m.get_lora(name))
        layer = SimpleNamespace(w13_lora_a_stacked=[torch.empty(1, count)], global_num_experts=count, ep_rank=0)
        vllm.model_manager.LoRAModelManager._stack_moe_lora_weights(manager, loaded, layer, f"{block}.experts")
        packed = loaded.get_lora(f"{block}.experts")
        up, down = ((b @ a).mT * packed.scaling for a, b in zip(packed.lora_a, packed.lora_b, strict=True))
    else:
        parts = [loaded.get_lora(f"{block}.{name}") for name in per_expert]
        packed = vllm.lora_weights.PackedLoRALayerWeights.pack_moe(parts, block)
        gate, down, up = (b @ a * s for a, b, s in zip(packed.lora_a, packed.lora_b, packed.scaling, strict=True))
        up = torch.cat([gate, up], 1)
    torch.testing.assert_close([up, down], [side.get_delta_weight("default") for side in (outer.base_layer, outer)])
