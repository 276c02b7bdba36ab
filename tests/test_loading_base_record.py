"""The record of an adapter's base: what it holds, what a load takes from it, and going on from a saved adapter."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig
from support.exports import COMMITS, REPOSITORY, distance, offline_hub, run_export, stock_model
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
    tokenizer,
)
from transformers import AutoModelForCausalLM

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, load_model
from trainer_ext.layers.quantized_tensor import format_of
from trainer_ext.loading.base_record import RECORD_NAME, base_differences, read_base_record
from trainer_ext.loading.origin import current_record


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return offline_hub(tmp_path / "hub", monkeypatch)


def small(**changes):
    return tiny(num_hidden_layers=1, **changes)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_the_commit_is_recorded_and_stock_peft_opens_it_without_a_warning(snapshot):
    saved(snapshot("main"), small())
    model = load_model(REPOSITORY, lora(lora_dropout=0.1), token="hf_secret")
    model.save_pretrained("adapter")
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("adapter").iterdir())
    # `main` moves on.
    saved(snapshot("v1"), small(initializer_range=0.2))
    (snapshot("v1").parents[1] / "refs/main").write_text(COMMITS["v1"])
    assert distance(load_model("adapter"), model) < 1e-5
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stock = AutoPeftModelForCausalLM.from_pretrained("adapter", experts_implementation="eager")
    assert distance(stock.to(model.device), model) < 1e-4


def test_an_adapter_on_the_hub_is_a_model(snapshot):
    model = load_model(saved("base", small()), lora(), weight_format="fp8", fp8_activations=True)
    model.save_pretrained(snapshot("v1", "someone/adapter"))
    again = load_model("someone/adapter", revision="v1")
    assert format_of(again) == "fp8" and distance(again, model) < 1e-5


def test_what_the_user_gives_wins_over_the_record():
    base = saved("base", small())
    load_model(base, lora(), weight_format="nvfp4", num_experts_per_tok=3).save_pretrained("adapter")
    model = load_model(base, adapter="adapter", weight_format="bf16", num_experts_per_tok=1, dtype=torch.bfloat16)
    assert (format_of(model), model.config.num_experts_per_tok, model.dtype) == ("bf16", 1, torch.bfloat16)
    assert format_of(load_model(small(), adapter="adapter")) == "nvfp4"


def test_a_config_that_was_changed_before_we_saw_the_model_is_recorded():
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
    model = load_model(
        AutoModelForCausalLM.from_pretrained(saved("base", small()), rope_parameters=rope).to(DEVICE), lora()
    )
    model.save_pretrained("adapter")
    assert read_base_record(Path("adapter")).config_changes == {"rope_parameters": rope}
    assert run_export("adapter", "merged", "merged")[0] == 0
    assert max(distance(load_model("adapter"), model), distance(stock_model("merged"), model)) < 1e-4


def test_a_base_is_found_from_anywhere_and_after_a_move(tmp_path, monkeypatch):
    model = load_model(saved("base", small()), lora())
    model.save_pretrained("adapter")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert distance(load_model("../adapter"), model) < 1e-5
    (tmp_path / "base").rename("moved")
    with pytest.raises(ValueError, match="no longer at"):
        load_model("../adapter")
    edit("../adapter/adapter_config.json", base_model_name_or_path="moved")
    assert base_differences(current_record(model), current_record(load_model("../adapter"))) == []


def test_a_base_with_other_weights_is_used_only_if_it_is_named(caplog):
    merged_in_memory = load_model(saved("base", small()), lora()).merge_and_unload()
    model = load_model(merged_in_memory, lora())
    model.save_pretrained("adapter")
    with pytest.raises(ValueError, match="trained on other weights"):
        load_model("adapter")
    for to in ("merged", "vllm"):
        status, printed = run_export("adapter", to, "out")
        assert status == 2 and "trained on other weights" in printed
    caplog.clear()
    other = load_model("base", adapter="adapter", weight_format="auto", num_experts_per_tok=1)
    assert "trained on other weights" in caplog.text
    differences = base_differences(current_record(model), current_record(other))
    assert "are not those of" in differences[0] and "num_experts_per_tok" in differences[1]


def test_base_weights_that_were_trained_by_hand_are_saved():
    model = load_model(saved("base", small()), lora())
    norm = model.get_base_model().model.norm.weight.requires_grad_(True)
    norm.data *= 2
    model.save_pretrained("first")
    load_model("first").save_pretrained("adapter")
    assert run_export("adapter", "merged", "merged")[0] == 0
    assert max(distance(load_model("adapter"), model), distance(stock_model("merged"), model)) < 1e-4
    assert "model.norm.weight" in run_export("adapter", "vllm", "served")[1]


def test_a_record_turns_on_no_code_and_a_damaged_one_is_named():
    load_model(saved("base", small()), lora()).save_pretrained("adapter")
    code = {"trust_remote_code": True, "attn_implementation": "someone/kernel", "auto_map": {"AutoConfig": "own.C"}}
    edit(f"adapter/{RECORD_NAME}", config_changes={**code, "num_experts_per_tok": 1})
    config = load_model("adapter").config
    assert config.num_experts_per_tok == 1 and config._attn_implementation == "sdpa" and "auto_map" not in vars(config)
    edit(f"adapter/{RECORD_NAME}", vocab_size=10**9)
    with pytest.raises(ValueError, match=f"{RECORD_NAME} cannot be read: vocab_size"):
        load_model("adapter")


def test_an_adapter_without_a_record_takes_what_its_run_and_tokenizer_show(snapshot):
    saved(snapshot("v1"), small())
    saved(snapshot("main"), small(initializer_range=0.2))
    model = load_model(REPOSITORY, lora(), weight_format="fp8", revision="v1")
    model.save_pretrained("out/checkpoint-3")
    text = tokenizer()
    text.eos_token = "w94"
    text.save_pretrained("out/checkpoint-3")
    # As version 0.1.0 left them.
    Path("out/checkpoint-3", RECORD_NAME).unlink()
    edit("out/checkpoint-3/adapter_config.json", revision=None)
    arguments = {"weight_format": "fp8", "fp8_activations": None, "model_init_kwargs": {"revision": "v1"}}
    Path("out/run.json").write_text(json.dumps({"model": REPOSITORY, "weight_format": "fp8", "arguments": arguments}))
    assert distance(load_model(REPOSITORY, adapter="out/checkpoint-3"), model) < 1e-5
    assert run_export("out/checkpoint-3", "merged", "merged")[0] == 0
    merged = stock_model("merged")
    assert distance(merged, model) < 1e-4 and merged.generation_config.eos_token_id == [1, 94]
    shutil.copytree("out/checkpoint-3", "alone")
    assert format_of(load_model("alone")) == "bf16"


@pytest.mark.parametrize("on_hub", [False, True])
def test_the_model_card_names_the_base_and_its_format(snapshot, on_hub):
    saved(snapshot("main") if on_hub else "my [base]", small())
    config = SFTConfig(**settings("out", weight_format="fp8"))
    trainer = SFTTrainer(REPOSITORY if on_hub else "my [base]", config, train_dataset=exchanges(), peft_config=lora())
    for write in (trainer.create_model_card, trainer.save_model):
        write()
        card = ModelCard.load("out/README.md")
        assert card.text.count("Weight format: fp8, quantized on load") == 1 and "None" not in card.text
        assert card.data.base_model == (REPOSITORY if on_hub else None)
        assert (COMMITS["main"] if on_hub else "the local model `my [base]`") in card.text


@pytest.mark.parametrize("as_model", [True, False])
def test_training_goes_on_from_a_saved_adapter_which_is_the_reference(as_model):
    base = saved("base", small(dtype=torch.bfloat16))
    first = load_model(base, lora(modules_to_save=["lm_head"], lora_dropout=0.25), weight_format="fp8")
    first.get_output_embeddings().weight.data *= 1.1
    first.save_pretrained("adapter")
    text = tokenizer()
    text.eos_token = "w94"
    text.save_pretrained("adapter")
    options = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2, "beta": 0.1, "disable_dropout": True}
    config = GRPOConfig(**settings("out", **options, model_init_kwargs={} if as_model else {"adapter": "adapter"}))
    trainer = GRPOTrainer("adapter" if as_model else base, even_share, config, prompts())
    assert format_of(trainer.model) == "fp8" and trainer.processing_class.eos_token == "w94"
    torch.testing.assert_close(adapter_weights(trainer.model), adapter_weights(first), atol=0, rtol=0)
    trainer.train()
    assert logged(trainer, "kl")[0] < 1e-8 < logged(trainer, "kl")[1]
    trainer.save_model()
    assert distance(load_model("out"), trainer.model) < 1e-5 < distance(first, trainer.model)
    assert read_base_record(Path("out")).lora_dropout == 0.25


def test_a_saved_adapter_takes_no_second_one():
    load_model(saved("base", small()), lora()).save_pretrained("adapter")
    with pytest.raises(ValueError, match="would start a new one"):
        SFTTrainer("adapter", SFTConfig(**settings("out")), train_dataset=exchanges(), peft_config=LoraConfig())
    with pytest.raises(ValueError, match="holds an adapter"):
        load_model("adapter", adapter="adapter")
