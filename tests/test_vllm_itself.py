"""`use_vllm` against an installed vLLM, on a dense model: its CPU build has no LoRA for experts."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny import even_share, logged, lora, prompts, saved, settings, tiny, tokenizer
from test_parallel import TWO_RANKS

from trainer_ext import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
QUIET = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}


def train(folder, **options):
    given = settings(folder, use_vllm=True, learning_rate=0.03, **options)
    config = GRPOConfig(**given, num_generations=2, max_completion_length=6, vllm_gpu_memory_utilization=0.2)
    adapter = lora(target_parameters=None)
    trainer = GRPOTrainer(f"{folder}/model", even_share, config, prompts(), None, tokenizer(), peft_config=adapter)
    trainer.train()
    # A step of this size moves log-probs by tenths, so an adapter that is one step old would show.
    gaps = logged(trainer, "mismatch/max_logprob_gap")
    assert len(gaps) == 3 and max(gaps) < 0.02 and min(logged(trainer, "grad_norm")) > 0, gaps
    trainer.end()


@pytest.fixture
def model(tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    return saved(tmp_path / "model", tiny("llama", head_dim=32, max_position_embeddings=256))


@pytest.mark.parametrize("launcher", [[], TWO_RANKS], ids=["alone", "two ranks"])
def test_a_colocated_engine_samples_from_each_steps_policy(model, launcher):
    """In a process of its own, since vLLM starts a process group."""
    command = [sys.executable, *launcher, __file__, Path(model).parent]
    ended = subprocess.run(command, timeout=600, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr[-4000:]


def test_a_server_samples_from_each_steps_policy(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enable-lora", "--max-lora-rank", "8", "--dtype", "float32", "--enforce-eager"]
    command += ["--gpu-memory-utilization", "0.2"]
    with subprocess.Popen(command, env={**os.environ, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        try:
            train(tmp_path, vllm_mode="server", vllm_server_base_url=f"http://127.0.0.1:{port}", vllm_server_timeout=90)
        finally:
            server.terminate()


if __name__ == "__main__":
    train(sys.argv[1], temperature=0.7)
