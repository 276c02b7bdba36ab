"""The names, settings, flags, metrics and JSON keys that users rely on.

Add a new one here. To remove or rename one breaks scripts and dashboards, and needs an entry in the changelog.
"""

import inspect
import json
import re
from dataclasses import fields

import pytest
import trl
from support.runs import grpo, sft
from support.tiny import saved, tiny

import trainer_ext
from trainer_ext.cli.main import main
from trainer_ext.evaluation.gate import Gate
from trainer_ext.recipe.lora import RecipeModelConfig
from trainer_ext.recipe.methods import METHODS
from trainer_ext.recipe.recipe import Mixture
from trainer_ext.recipe.rewards import BUILT_IN_REWARDS
from trainer_ext.rollout.options import SUPPORTED

OUR_NAMES = {
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "EndEpisode",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "ModelConfig",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "apply_safe_defaults",
    "generate",
    "load_model",
}
TRLS_NAMES = {
    "DatasetMixtureConfig",
    "ScriptArguments",
    "TrlParser",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
}
PARAMETERS = {
    "load_model": [
        "name_or_model",
        "peft_config=None",
        "adapter=None",
        "weight_format='auto'",
        "fp8_activations=None",
        "batch_invariant=None",
        "**from_pretrained_kwargs",
    ],
    "generate": ["model", "prompt_ids", "generation_config=None", "**overrides"],
    "apply_safe_defaults": ["weight_format='fp8'"],
}
GENERATION_OPTIONS = {
    "do_sample",
    "eos_token_id",
    "max_length",
    "max_new_tokens",
    "min_new_tokens",
    "min_p",
    "num_return_sequences",
    "presence_penalty",
    "repetition_penalty",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
}

# The settings that TRL lacks or gives another default, with our default.
SHARED_SETTINGS = {
    "batch_invariant": None,
    "cpu_offload": None,
    "expert_parallel_size": 1,
    "fp8_activations": None,
    "kv_cache_dtype": "auto",
    "layer_graphs": True,
    "routing_replay": True,
    "use_cpu": None,
    "weight_format": "auto",
}
PREFERENCE_SETTINGS = {
    "batch_invariant": None,
    "cpu_offload": None,
    "expert_parallel_size": 1,
    "fp8_activations": None,
    "layer_graphs": True,
    "max_length": None,
    "use_cpu": None,
    "weight_format": "auto",
}
TOOL_SETTINGS = {"tool_timeout": 300.0, "max_tool_response_length": None}
SETTINGS = {
    "DPOConfig": PREFERENCE_SETTINGS,
    "KTOConfig": PREFERENCE_SETTINGS,
    "RewardConfig": PREFERENCE_SETTINGS,
    "SFTConfig": {**SHARED_SETTINGS, "max_length": None},
    "GRPOConfig": {
        **SHARED_SETTINGS,
        **TOOL_SETTINGS,
        "vllm_importance_sampling_mode": "token_truncate",
        "max_staleness": 0,
        "dynamic_sampling": False,
    },
    "RLOOConfig": SHARED_SETTINGS,
    "DistillationConfig": SHARED_SETTINGS | TOOL_SETTINGS,
    "ModelConfig": {"dtype": None, "lora_dropout": 0.0},
}

# Besides the settings of the configs, and the keys of TRL's script arguments and dataset mixtures.
SHARED_RECIPE_KEYS = {
    "adapter",
    "env",
    "eval_dataset_name",
    "lora_expert_r",
    "num_processes",
    "prompt_as_chat",
    "prompt_column",
    "resume_from_checkpoint",
    "system_prompt",
}
RECIPE_KEYS = {
    "sft": SHARED_RECIPE_KEYS | {"answer_column"},
    "dpo": SHARED_RECIPE_KEYS,
    "kto": SHARED_RECIPE_KEYS | {"answer_column"},
    "reward": SHARED_RECIPE_KEYS,
    "grpo": SHARED_RECIPE_KEYS | {"answer_column", "reward_funcs", "reward_model_name_or_path", "tools", "environment"},
    "rloo": SHARED_RECIPE_KEYS | {"answer_column", "reward_funcs", "reward_model_name_or_path"},
    "distillation": SHARED_RECIPE_KEYS | {"tools", "environment"},
}
REWARDS = {
    "accuracy_reward",
    "final_number_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
}
GATE_KEYS = {
    "apply_chat_template",
    "backend",
    "chat_template_kwargs",
    "fewshot_as_multiturn",
    "gen_kwargs",
    "include_path",
    "kv_cache_dtype",
    "limit",
    "max_model_len",
    "model_name",
    "num_fewshot",
    "rtol",
    "system_instruction",
    "tasks",
    "think_end_token",
    "trust_remote_code",
    "weight_format",
}

WEIGHT_FORMAT = "--weight-format {auto,bf16,fp8,nvfp4,mxfp4}"
MODEL_FLAGS = {"--adapter", "--chat-template-kwargs", "--model", "--trust-remote-code", WEIGHT_FORMAT}
FLAGS = {
    **{method: {"--config"} for method in RECIPE_KEYS},
    "doctor": {
        "--capability",
        "--completions",
        "--config",
        "--cpu-offload",
        "--device",
        "--json",
        "--lora-expert-rank",
        "--lora-rank",
        "--memory",
        "--micro-batch",
        "--model",
        "--num-generations",
        "--platform {cuda,rocm,xpu,cpu}",
        "--prompt-tokens",
        "--ranks",
        "--tokens",
        WEIGHT_FORMAT,
    },
    "tune": {"--model", "--quick", "--ranks", WEIGHT_FORMAT},
    "chat": {*MODEL_FLAGS, "--max-new-tokens", "--seed", "--system-prompt", "--temperature", "--top-k", "--top-p"},
    "eval": {
        *MODEL_FLAGS,
        "--apply-chat-template",
        "--config",
        "--config-list-file",
        "--gen-kwargs",
        "--include-path",
        "--limit",
        "--max-model-len",
        "--num-fewshot",
        "--output",
        "--system-instruction",
        "--tasks",
        "--think-end-token",
    },
    "export": {
        "--adapter",
        "--dtype {auto,float32}",
        "--model",
        "--output",
        "--to {vllm,merged}",
        "--trust-remote-code",
        WEIGHT_FORMAT,
    },
}

SHARED_METRICS = {
    "aux_loss",
    "entropy",
    "epoch",
    "grad_norm",
    "learning_rate",
    "loss",
    "num_tokens",
    "peak_memory_gib",
    "step",
    "update/seconds",
    "update/skipped",
}
METRICS = {
    "sft": SHARED_METRICS | {"mean_token_accuracy"},
    "grpo": SHARED_METRICS
    | {
        "clip_ratio/high_max",
        "clip_ratio/high_mean",
        "clip_ratio/low_mean",
        "clip_ratio/low_min",
        "clip_ratio/region_mean",
        "completions/clipped_ratio",
        "completions/max_length",
        "completions/max_terminated_length",
        "completions/mean_length",
        "completions/mean_terminated_length",
        "completions/min_length",
        "completions/min_terminated_length",
        "experts/max_load_over_mean",
        "frac_reward_zero_std",
        "mismatch/kl",
        "mismatch/max_logprob_gap",
        "mismatch/routing_flips",
        "reward",
        "reward_std",
        "rewards/even_share/mean",
        "rewards/even_share/std",
        "rewards/seconds",
        "rollout/mean_batch_size",
        "rollout/prefix_cache_hit_rate",
        "rollout/seconds",
        "rollout/tokens_per_second",
        "sampling/frac_modified_importance_sampling_ratio",
        "sampling/importance_sampling_ratio/max",
        "sampling/importance_sampling_ratio/mean",
        "sampling/importance_sampling_ratio/min",
        "sampling/raw_importance_sampling_ratio/max",
        "sampling/raw_importance_sampling_ratio/mean",
        "sampling/raw_importance_sampling_ratio/min",
        "sampling/sampling_logp_difference/max",
        "sampling/sampling_logp_difference/mean",
        "step_time",
    },
}

VERSIONS = {"accelerate", "peft", "torch", "transformers", "trainer-ext", "triton", "trl"}
RUN_KEYS = {"arguments", "backend", "device", "env", "model", "processes", "versions", "weight_format"}
# By the path to an object in the report.
DOCTOR_KEYS = {
    (): {
        "capability",
        "device",
        "env",
        "env_reasons",
        "formats",
        "memory_gib",
        "model",
        "platform",
        "tables",
        "user_tables",
        "versions",
    },
    ("versions",): VERSIONS,
    ("formats",): {"bf16", "fp8", "mxfp4", "nvfp4"},
    ("formats", "fp8"): {"backend", "reason"},
    ("tables",): {"dense N=32,K=64", "dense N=64,K=64", "experts"},
    ("tables", "experts"): {"file", "gemms", "match", "unused_file", "skinny_tokens"},
    ("model",): {
        "adapters_gib",
        "batch_invariant",
        "completions",
        "cpu_offload",
        "fast_paths",
        "fits",
        "kv_cache_gib",
        "micro_batch_tokens",
        "name",
        "optimizer_gib",
        "ranks",
        "running_completions",
        "tokens",
        "total_gib",
        "weight_format",
        "weights_gib",
        "work_space_gib",
    },
    ("model", "batch_invariant"): {"supported", "reason"},
    ("model", "fast_paths"): {
        "fused MoE",
        "fused QK norm + RoPE",
        "fused add + RMSNorm",
        "fused router",
        "packed update",
        "paged KV cache",
        "piecewise CUDA graphs",
    },
    ("model", "fast_paths", "fused MoE"): {"enabled", "reason"},
}
TRAINERS = {"sft": sft, "grpo": grpo}


def defaults(config_class):
    return {field.name: field.default for field in fields(config_class)}


def usage(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return " ".join(capsys.readouterr().out.partition("\n\n")[0].split())


def test_the_package_exports_these_names():
    assert set(trainer_ext.__all__) == OUR_NAMES | TRLS_NAMES
    assert {
        name for name in trainer_ext.__all__ if getattr(trainer_ext, name) is getattr(trl, name, None)
    } == TRLS_NAMES


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_takes_these_parameters(name):
    parameters = inspect.signature(getattr(trainer_ext, name)).parameters.values()
    assert [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters] == PARAMETERS[name]


def test_generate_takes_these_options():
    assert SUPPORTED == GENERATION_OPTIONS


def test_generate_returns_these_fields():
    out = trainer_ext.generate(trainer_ext.load_model(tiny()), [[5]], max_new_tokens=1, seed=0, kv_cache_dtype="auto")
    assert {name for name in dir(out) if not name.startswith("_")} == {"completion_ids", "logprobs", "finish_reasons"}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_config_is_trls_with_these_settings(name):
    assert defaults(getattr(trainer_ext, name)) == defaults(getattr(trl, name)) | SETTINGS[name]


@pytest.mark.parametrize("method", RECIPE_KEYS)
def test_a_recipe_takes_trls_keys_and_these(method):
    script_class = METHODS[method].script_class
    trls_keys = {*defaults(trl.ScriptArguments), *defaults(trl.DatasetMixtureConfig)}
    model_keys = {*defaults(RecipeModelConfig)} - {*defaults(trl.ModelConfig)}
    assert {*defaults(script_class), *defaults(Mixture), *model_keys} == trls_keys | RECIPE_KEYS[method]


def test_a_recipe_can_name_these_rewards():
    assert set(BUILT_IN_REWARDS) == REWARDS


def test_a_gate_takes_these_keys():
    assert set(defaults(Gate)) == GATE_KEYS


def test_the_command_has_these_subcommands(capsys):
    assert set(re.search(r"\{(.*?)\}", usage(capsys))[1].split(",")) == set(FLAGS)


@pytest.mark.parametrize("command", FLAGS)
def test_a_subcommand_takes_these_flags(command, capsys):
    assert set(re.findall(r"--[\w-]+(?: \{.*?\})?", usage(capsys, command))) == FLAGS[command]


@pytest.mark.parametrize("method", METRICS)
def test_a_step_logs_these_metrics(method, tmp_path):
    trainer = TRAINERS[method](tmp_path, max_steps=1)
    trainer.train()
    assert set(trainer.state.log_history[0]) == METRICS[method]


def test_run_json_has_these_keys(tmp_path):
    sft(tmp_path, max_steps=1).train()
    record = json.loads((tmp_path / "run.json").read_bytes())
    assert set(record) == RUN_KEYS
    assert set(record["versions"]) == VERSIONS
    assert set(record["device"]) == {"capability", "name", "platform"}


@pytest.mark.parametrize("path", DOCTOR_KEYS, ids=lambda path: ".".join(path) or "top")
def test_doctors_json_has_these_keys(path, tmp_path, capsys):
    assert main(["doctor", "--json", "--device", "NVIDIA H200", "--model", saved(tmp_path / "model")]) == 0
    entry = json.loads(capsys.readouterr().out)
    for key in path:
        entry = entry[key]
    assert set(entry) == DOCTOR_KEYS[path]
