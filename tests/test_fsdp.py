"""FSDP2, with two gloo ranks on loopback, against one process on the same batches."""

import os
import socket
import subprocess
import sys

import pytest
from peft import IA3Config, PeftModel
from support import fsdp_jobs
from support.tiny import DEVICE, adapter_weights, exchanges, lora, saved, settings, tiny, tokenizer
from test_expert_parallel import assert_as_one_process, facts
from test_quantized import BLOCK_FP8, block_fp8, mxfp4, write

from trainer_ext import SFTConfig, SFTTrainer
from trainer_ext.cli.main import main
from trainer_ext.recipe.settings import SHIPPED

FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
FROM_FILES = ["fp8", "nvfp4", "mxfp4", "grpo", "accumulated", "fp8_grpo"]
EQUAL = [*FROM_FILES, "object", "latent", "recurrent", "capped", "router", "mixed", "server", "colocated"]


def launch(*jobs):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", SHIPPED / "accelerate/fsdp2.yaml"]
    command += ["--num_processes", "2", "--mixed_precision", "no", "--main_process_port", str(port)]
    command += ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--fsdp_cpu_ram_efficient_loading", "true"]
    subprocess.run(
        [*command, fsdp_jobs.__file__, *jobs], env={**os.environ, "OMP_NUM_THREADS": "1"}, timeout=400, check=True
    )


@pytest.mark.skipif(DEVICE.type != "cpu", reason="its ranks share a CPU; hide the GPU to run it")
def test_a_sharded_model_trains_saves_and_resumes_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("qwen3_moe")
    write(tmp_path / "fp8", tiny(), block_fp8, BLOCK_FP8)
    write(tmp_path / "mxfp4", tiny("gpt_oss"), mxfp4, {"quant_method": "mxfp4"}, lambda key: key.endswith("_proj"))

    fsdp_jobs.run("sft")
    launch("sft", *EQUAL, "bf16", "resumed", "grpo_resumed", "tools", "disjoint", "refusals")
    fsdp_jobs.run(*EQUAL, "bf16", "resumed")

    for job in ("sft", *EQUAL):
        assert_as_one_process(job, 2)
        for rank in (0, 1):
            ours, alone = facts(job, 2, rank), facts(job, 1)
            assert ours["greedy"] == alone["greedy"] and ours["eval_loss"] == pytest.approx(alone["eval_loss"]), job
            assert 0.45 < ours["bytes"] / alone["bytes"] < 0.55 and not alone["sharded"], job
            assert any("lora_A" in name for name in ours["sharded"]), job
            assert max(ours["mismatch/max_logprob_gap"], default=0) < 1e-3, job
    assert facts("bf16", 2)["grad_norm"] == pytest.approx(facts("bf16", 1)["grad_norm"], rel=0.02)
    # Each resumed the other's checkpoint.
    for ranks in (1, 2):
        assert_as_one_process("resumed", ranks, alone="sft")
    assert_as_one_process("grpo_resumed", 2, alone="grpo")
    # A layer was sharded before the next one was read.
    assert all(facts(job, 2)["read"] == [1, 2] for job in ("sft", *FROM_FILES))
    # Two layers, gathered for each of two rollouts and for one look at the attention.
    assert facts("grpo", 2)["gathers"] == 6
    assert max(facts("tools", 2)["mismatch/max_logprob_gap"]) < 1e-3
    # An expert that is idle in one process gets the other's gradient, whichever holds its rows. Stock PEFT opens it.
    before = adapter_weights(fsdp_jobs.disjoint("unused").model)
    after = adapter_weights(PeftModel.from_pretrained(tiny(), "disjoint_2"))
    assert all((after[name] != before[name]).view(4, -1).any(1).all() for name in before if "experts.lora_A" in name)


@pytest.mark.parametrize(
    ("launched", "changes", "adapter", "cause"),
    [({"ACCELERATE_USE_FSDP": "true"}, {}, lora(), "must be version 2"),
     ({"ACCELERATE_USE_DEEPSPEED": "true"}, {}, lora(), "DeepSpeed is not supported"),
     (FSDP2, {}, lora(), "one process with no process group"), (FSDP2, {}, None, "only adapters train"),
     (FSDP2, {"expert_parallel_size": 2}, lora(), "do not work together"),
     (FSDP2, {"optim": "adafactor"}, lora(), "`optim`"), (FSDP2, {}, lora(use_dora=True), "`use_dora` reads"),
     (FSDP2, {}, IA3Config(), "needs a loaded model")],
)  # fmt: skip
def test_what_fsdp_cannot_honour_is_refused_before_loading(tmp_path, monkeypatch, launched, changes, adapter, cause):
    config = SFTConfig(**settings(tmp_path, **changes))
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=cause):
        SFTTrainer("not/read", config, None, exchanges(), None, tokenizer(), peft_config=adapter)


def test_a_recipe_that_asks_for_fsdp_is_refused_without_a_launcher(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # transformers sets it for good.
    exchanges().to_json(tmp_path / "rows.jsonl")
    flags = ["--model_name_or_path", saved(tmp_path / "model"), "--dataset_name", str(tmp_path / "rows.jsonl")]
    assert main(["sft", *flags, "--use_peft", "--fsdp", "true", "--output_dir", str(tmp_path)]) == 2
    assert "accelerate launch --use_fsdp" in capsys.readouterr().err
