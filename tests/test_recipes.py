"""`trainer-ext grpo` and `trainer-ext sft`: recipes, flags, bad input, and the shipped recipes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from tiny import chat_tokenizer, exchanges, saved, tiny

from trainer_ext.cli import main
from trainer_ext.inputs.recipe import Recipe
from trainer_ext.inputs.rewards import final_number_reward
from trainer_ext.inputs.settings import SHIPPED, read_flags, read_settings

RECIPE = """\
model_name_or_path: model
dataset_name: rows.jsonl
use_peft: true
reward_funcs: [tiny.even_share]
num_generations: 2
max_completion_length: 4
max_steps: 2
output_dir: out
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    saved("model")
    exchanges().to_json("rows.jsonl")
    return tmp_path


def parsed(text, *flags, method="grpo"):
    Path("recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Recipe.of(method, Path("recipe.yaml"), read_settings(Path("recipe.yaml")) | read_flags(list(flags)))


def test_values_take_the_type_of_their_field_and_flags_win(folder):
    text = RECIPE + "learning_rate: 1e-4\nsave_strategy: no\nrun_name: 007\nlora_target_modules: q_proj\nbeta: '0.5'\n"
    recipe = parsed(text, "--max-steps", "5", "--no_routing_replay", "--generation_kwargs", '{"min_p": 1e-1}')
    args = recipe.args
    assert (args.learning_rate, args.save_strategy, args.run_name, args.beta) == (1e-4, "no", "007", 0.5)
    assert (args.max_steps, args.routing_replay, args.generation_kwargs) == (5, False, {"min_p": 0.1})
    assert (recipe.model.lora_target_modules, recipe.model.lora_dropout, recipe.model.dtype) == (["q_proj"], 0, None)


@pytest.mark.parametrize(
    "content", [RECIPE.encode("utf-8-sig"), RECIPE.encode("utf-16"), RECIPE.replace("\n", " \r\n").encode()]
)
def test_a_recipe_as_an_editor_saves_it(folder, content):
    assert parsed(content).values == parsed(RECIPE).values


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)
BAD = [
    ("learning_rat: 1", "line 9: unknown key `learning_rat`. Did you mean `learning_rate`?"),
    ("learning_rate: fast", "`learning_rate` must be a number, not 'fast'"),
    ("seed: 1.5", "`seed` must be a whole number"),
    ("weight_format: int4", "must be one of auto, bf16"),
    ("loss_type: dapoo", "`loss_type` must be one of"),
    ("max_steps: 3", "`max_steps` is set twice"),
    ("seed: [1", "is not valid YAML"),
    ("seed:\xa01\nlora_alpha: 2", "has a no-break space"),
    ("prompt_column: question", "has no column `question`. It has: prompt, completion"),
    ("lora_target_modules: [qkv]", "'qkv' matches nothing"),
    ("eval_strategy: steps", "Set `eval_dataset_name`"),
    ("load_in_4bit: true", "weight_format=nvfp4"),
    ("num_processes: 2", "asks for 2 processes, and the launch gave 1"),
    ("seed: !!python/object/apply:os.getpid []", "is not allowed"),
    ("trust_remote_code: true", "cannot allow remote code"),
    ("env: {LD_PRELOAD: x.so}", "LD_PRELOAD can make a program run"),
    ("seed: " + "[" * 17 + "]" * 17, "limit of 16 levels"),
    ("#" * 2**18, "limit of 256 KiB"),
    (BOMB, "limit of 20000 values"),
    ("--dataset_name missing.csv", "missing.csv does not exist"),
    ("--dataset_name empty.jsonl", "is empty"),
    ("--reward_funcs nowhere.reward", "nowhere.reward cannot be imported"),
    ("--reward_funcs final_number_reward", "no column `answer`"),
    ("--model_name_or_path ./missing", "./missing does not exist"),
    ("--config missing.yaml", "There is no file missing.yaml"),
    ("--num_generations 3", "divisible by"),
]


@pytest.mark.parametrize(("change", "cause"), BAD, ids=[change[:30] for change, _ in BAD])
def test_bad_input_is_one_message_before_the_weights_load(folder, change, cause, capsys):
    (folder / "model/model.safetensors").unlink()
    (folder / "empty.jsonl").write_text("\n")
    flags = change.split() if change.startswith("--") else []
    (folder / "recipe.yaml").write_text(RECIPE + ("" if flags else change))
    capsys.readouterr()
    assert main(["grpo", "--config", "recipe.yaml", *flags]) == 2
    error = capsys.readouterr().err
    assert cause in error.partition("trainer-ext: error: ")[2] and "Traceback" not in error


def test_under_accelerate_and_again_from_the_resolved_recipe(folder):
    (folder / "recipe.yaml").write_text(
        RECIPE + "hub_token: secret-word\nlearning_rate: 1e-2\nfull_determinism: true\n"
    )
    launch, command = ["-m", "accelerate.commands.launch", "--num_processes", "1"], ["-m", "trainer_ext", "grpo"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    env["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # accelerate would take one, and round its sums otherwise.
    subprocess.run([sys.executable, *launch, *command, "--config", "recipe.yaml", "--seed", "7"], check=True, env=env)
    assert not any(
        "secret-word" in (folder / "out" / name).read_text() for name in ("run.json", "resolved_recipe.yaml")
    )
    # A new process too: full_determinism sets variables that CUDA's libraries read as they start.
    again = [sys.executable, *command, "--config", "out/resolved_recipe.yaml", "--output_dir", "again"]
    subprocess.run(again, check=True, env=env)
    first, second = (PeftModel.from_pretrained(tiny(), name).state_dict() for name in ("out", "again"))
    torch.testing.assert_close(first, second)
    assert all(value.any() for name, value in first.items() if "lora_B" in name)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_runs_on_a_stand_in_from_any_folder(folder, path):
    values, method = yaml.safe_load(path.read_bytes()), "sft" if "sft" in path.stem else "grpo"
    words = chat_tokenizer()
    tiny(vocab_size=len(words)).save_pretrained("model")
    (folder / "model/chat_template.jinja").unlink()
    words.save_pretrained("model")
    flags = ["--model_name_or_path", "model", "--max_steps", "1", "--output_dir", "out", "--logging_steps", "1"]
    flags += ["--per_device_train_batch_size", "8", "--gradient_accumulation_steps", "1"]
    flags += ["--num_processes", "1", "--expert_parallel_size", "1"]
    flags += ["--max_completion_length", "4"] * (method == "grpo")
    if not values["dataset_name"].startswith("data/"):
        flags += ["--dataset_name", str(SHIPPED / "data/arithmetic_test.jsonl")]
    flags += [word for format in ("fp8", "nvfp4") if format in path.stem for word in ("--weight_format", format)]
    assert main([method, "--config", path.stem, *flags]) == 0
    assert json.loads((folder / "out/trainer_state.json").read_text())["global_step"] == 1
    assert (folder / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [("It is 1,000.", "so 5 + 995\n#### 1000", 1), ("7", "007", 1), ("#### 18\nQuestion 2", 18, 1), ("$2.50", "2.5", 1),
     ("\\boxed{-3} of 4", "-3", 1), ("10-3", "-3", 0), ("12 or 13", "12", 0), ("none", "0", 0), ("1,2", "12", 0)],
)  # fmt: skip
def test_the_final_number(completion, answer, reward):
    assert final_number_reward([completion, [{"content": completion}]], [answer] * 2) == [reward] * 2
