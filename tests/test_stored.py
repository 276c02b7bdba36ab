"""What earlier versions stored still opens, runs and resumes. `tests/stored/README.md` describes the files."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from support.tiny import forward_logprobs

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, generate, load_model
from trainer_ext.cli.main import main
from trainer_ext.kernels.gemm.config import ROLES, GemmConfig, LayerShape
from trainer_ext.kernels.gemm.selector import GemmSelector
from trainer_ext.kernels.operands import Activation, DeviceInfo
from trainer_ext.tuning.layer import Layer

STORED = Path(__file__).parent / "stored"
TRAINERS = {"sft": SFTTrainer, "grpo": GRPOTrainer}
SAMPLES = json.loads((STORED / "logprobs.json").read_bytes())


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    """Work in a copy, since the files name each other by relative paths and a run writes beside them."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def record_steps(method, monkeypatch):
    """Return a list that gets the number of each step that a trainer runs."""
    steps = []
    training_step = TRAINERS[method].training_step

    def recorded(trainer, *args, **kwargs):
        steps.append(trainer.state.global_step + 1)
        return training_step(trainer, *args, **kwargs)

    monkeypatch.setattr(TRAINERS[method], "training_step", recorded)
    return steps


def assert_adapter_is_the_unbroken_runs(folder, run):
    expected = load_file(STORED / run / "adapter_model.safetensors")
    torch.testing.assert_close(load_file(Path(folder, "adapter_model.safetensors")), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("arguments", [("base", None, "sft"), ("sft",)], ids=["on its base", "alone"])
def test_the_adapter_gives_the_same_logprobs(arguments):
    model = load_model(*arguments).eval()
    samples = zip(SAMPLES["prompt_ids"], SAMPLES["completion_ids"], SAMPLES["logprobs"], strict=True)
    for prompt, completion, expected in samples:
        logprobs = forward_logprobs(model, prompt, completion)
        torch.testing.assert_close(logprobs, torch.tensor(expected), atol=1e-4, rtol=0)


def test_a_seed_gives_the_same_samples():
    out = generate(load_model("base", adapter="sft"), SAMPLES["prompt_ids"], max_new_tokens=8, do_sample=True, seed=7)
    assert out.completion_ids == SAMPLES["completion_ids"]


@pytest.mark.parametrize("method", TRAINERS)
def test_the_checkpoint_resumes_to_the_unbroken_runs_weights(method, monkeypatch):
    Path(method, "adapter_model.safetensors").unlink()
    steps = record_steps(method, monkeypatch)
    assert main([method, "--config", f"{method}/resolved_recipe.yaml", "--resume_from_checkpoint", "true"]) == 0
    assert steps == [4, 5, 6]
    assert_adapter_is_the_unbroken_runs(method, method)


def test_the_checkpoint_with_unfinished_rows_resumes_to_the_unbroken_runs_weights(monkeypatch):
    Path("carry_over/adapter_model.safetensors").unlink()
    steps = record_steps("grpo", monkeypatch)
    assert main(["grpo", "--config", "carry_over/recipe.yaml", "--resume_from_checkpoint", "true"]) == 0
    assert steps == [3, 4, 5]
    assert_adapter_is_the_unbroken_runs("carry_over", "carry_over")


def one_layer_trainer(model, peft_config=None):
    settings = {"learning_rate": 2e-2, "adam_epsilon": 1e-3, "per_device_train_batch_size": 4, "max_steps": 6}
    config = SFTConfig("one_layer", save_steps=3, bf16=False, report_to="none", **settings)
    return SFTTrainer(model, config, train_dataset=Dataset.from_json("data/train.jsonl"), peft_config=peft_config)


def test_a_checkpoint_whose_targets_now_mean_other_weights_is_refused_with_advice():
    lora = LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "down_proj"], layers_to_transform=[1])
    with pytest.raises(ValueError, match="give the checkpoint as the model"):
        one_layer_trainer("base", lora).train(resume_from_checkpoint=True)


def test_that_checkpoint_resumes_when_it_is_given_as_the_model(monkeypatch):
    steps = record_steps("sft", monkeypatch)
    trainer = one_layer_trainer("one_layer/checkpoint-3")
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model("resumed")
    assert steps == [4, 5, 6]
    assert_adapter_is_the_unbroken_runs("resumed", "one_layer")


@pytest.mark.parametrize("method", TRAINERS)
def test_the_resolved_recipe_runs(method, monkeypatch):
    steps = record_steps(method, monkeypatch)
    assert main([method, "--config", f"{method}/resolved_recipe.yaml", "--output_dir", "again"]) == 0
    assert steps == [1, 2, 3, 4, 5, 6]
    assert_adapter_is_the_unbroken_runs("again", method)


@pytest.mark.parametrize(("method", "config_class"), [("sft", SFTConfig), ("grpo", GRPOConfig)])
def test_the_training_arguments_unpickle_with_every_setting(method, config_class):
    args = torch.load(f"{method}/checkpoint-3/training_args.bin", weights_only=False)
    assert type(args) is config_class
    assert (args.learning_rate, args.weight_format) == (0.02, "auto")
    settings = json.loads(Path(method, "run.json").read_bytes())["arguments"]
    assert settings.keys() <= {field.name for field in fields(config_class)}


@pytest.mark.parametrize("role", ["up", "down", "up_grad", "down_grad"])
def test_the_tile_table_gives_its_entries(role):
    shape = LayerShape(8, 512)
    selector = GemmSelector.load(shape, DeviceInfo("NVIDIA A100-SXM4-80GB", 2**20), 2, STORED / "tables")
    small = GemmConfig(block_m=32, block_n=64, block_k=256, num_warps=2, num_stages=5, swap_ab=True)
    large = GemmConfig(block_m=128, block_n=32, block_k=64, num_warps=8, num_stages=2)
    layer = Layer(shape, hidden=1024, top_k=8, activation=Activation())
    assert selector.select(layer.problem(ROLES[role], 4, 16)) == small
    assert selector.select(layer.problem(ROLES[role], 256, 16)) == large


def test_the_tile_table_of_version_2_gives_each_kernels_entry():
    layer = Layer(LayerShape(0, 1024, 512))
    device_info = DeviceInfo("NVIDIA H20", 2**20, hopper=True)
    selector = GemmSelector.load(layer.shape, device_info, 2, STORED / "tables")
    in_fp16 = Layer(layer.shape, dtype=torch.float16)  # The Hopper kernel does not take it.
    cases = (layer, 8), (in_fp16, 8), (in_fp16, 1000)
    configs = [selector.select(each.problem(ROLES["dense"], num_tokens, 16)) for each, num_tokens in cases]
    assert configs == [
        GemmConfig(32, 128, 64, num_warps=12, num_stages=7, swap_ab=True, kernel="hopper"),
        GemmConfig(16, 64, 256, num_warps=4, num_stages=2, swap_ab=True, kernel="split_k"),
        GemmConfig(128, 32, 64, num_warps=8, num_stages=2),
    ]
