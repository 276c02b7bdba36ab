"""Expert parallel, with gloo ranks on loopback, against one process on the same batches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from support import expert_parallel_jobs
from support.tiny import DEVICE, exchanges, lora, saved, settings, tiny, tokenizer
from test_eval import stock  # noqa: F401
from test_quantized import BLOCK_FP8, block_fp8, mxfp4, write

from trainer_ext import SFTConfig, SFTTrainer
from trainer_ext.recipe.settings import SHIPPED

EQUAL = ["sft", "fp8", "nvfp4", "stacked", "mxfp4", "object", "grpo", "accumulated", "buckets", "recurrent", "idle"]


def launch(ranks, size, *jobs):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(ranks), expert_parallel_jobs.__file__, str(size), *jobs]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, timeout=400, check=True)


def facts(job, ranks, rank=0):
    return torch.load(f"{job}_{rank}_of_{ranks}.pt")


def assert_as_one_process(job, ranks, alone=None):
    ours, theirs = (load_file(f"{name}/adapter_model.safetensors") for name in (f"{job}_{ranks}", f"{alone or job}_1"))
    torch.testing.assert_close(ours, theirs, atol=5e-6, rtol=0, msg=lambda text: f"{job}: {text}")
    norms, expected = facts(job, ranks)["grad_norm"], facts(alone or job, 1)["grad_norm"]
    assert norms == pytest.approx(expected, rel=1e-4) and min(norms) > 0.01, job


@pytest.mark.skipif(DEVICE.type != "cpu", reason="its ranks share a CPU; hide the GPU to run it")
def test_divided_experts_train_save_resume_and_evaluate_as_one_process_does(stock, tmp_path):  # noqa: F811
    saved("qwen3_moe"), saved("gpt_oss", tiny("gpt_oss"))
    write(tmp_path / "fp8", tiny(), block_fp8, BLOCK_FP8)
    write(tmp_path / "mxfp4", tiny("gpt_oss"), mxfp4, {"quant_method": "mxfp4"}, lambda key: key.endswith("_proj"))
    metrics = {"say": ("exact_match,none", 0), "pick": ("acc,none", 0), "read": ("bits_per_byte,none", 99)}
    tasks = [{"name": task, "metrics": [{"name": name, "value": value}]} for task, (name, value) in metrics.items()]
    Path("gate.yaml").write_text(yaml.safe_dump({"model_name": "model", "include_path": "tasks", "tasks": tasks}))

    launch(2, 2, *EQUAL, "grpo_resumed", "tools", "refusals", "eval")
    launch(4, 2, "resumed", "grpo")
    expert_parallel_jobs.run(*EQUAL, "resumed", "eval")

    for job in EQUAL:
        assert_as_one_process(job, 2)
        assert [2 * facts(job, 2, rank)["bytes"] for rank in (0, 1)] == [facts(job, 1)["bytes"]] * 2, job
    # Each process read two of a layer's four experts, and never held the others.
    assert facts("sft", 2)["read"] == facts("stacked", 2)["read"] == [2] * 4
    assert_as_one_process("grpo", 4)
    assert_as_one_process("grpo_resumed", 2, alone="grpo")
    for ranks in (1, 4):
        assert_as_one_process("resumed", ranks, alone="sft")
    assert min(facts("tools", 2)["tools/call_frequency"]) > 0
    assert max(gap for job in ("tools", "grpo") for gap in facts(job, 2)["mismatch/max_logprob_gap"]) < 1e-3
    alone, divided = (json.loads(Path(f"eval_{ranks}.json").read_bytes())["gates"][0]["scores"] for ranks in (1, 2))
    assert [each["measured"] for each in divided] == pytest.approx([each["measured"] for each in alone], rel=1e-5)
    assert alone[0]["measured"] > 0.3


@pytest.mark.parametrize("size", [0, 2])
def test_a_launch_with_too_few_processes_is_refused(tmp_path, size):
    config = SFTConfig(**settings(tmp_path), expert_parallel_size=size)
    with pytest.raises(ValueError, match="must divide the number of processes, and the launch gave 1"):
        SFTTrainer("not/read", config, None, exchanges(), None, tokenizer(), peft_config=lora())


@pytest.mark.parametrize(
    ("launcher", "recipe"), [("one-node", "qwen3-235b-fp8-grpo"), ("four-nodes", "deepseek-v3-fp8-grpo")]
)
def test_the_shipped_launchers_start_what_their_recipes_ask_for(launcher, recipe):
    config = load_config_from_file(str(SHIPPED / f"accelerate/{launcher}.yaml"))
    assert config.num_processes == yaml.safe_load((SHIPPED / f"{recipe}.yaml").read_bytes())["num_processes"]
