"""`use_vllm` against an installed vLLM, on a dense model: its CPU build has no LoRA for experts."""

import importlib.util
import os
import subprocess
import sys

import pytest
from support.launches import free_port, launch, torchrun
from support.tiny import saved, tiny
from support.vllm_jobs import assert_trains_on_policy

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
QUIET = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    return saved(tmp_path / "model", tiny("llama", head_dim=32, max_position_embeddings=256))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_colocated_engine_samples_from_each_steps_policy(tmp_path, model, world_size):
    """In a process of its own, since vLLM starts a process group."""
    launcher = torchrun(world_size) if world_size > 1 else []
    ended = launch(tmp_path, world_size, *launcher, "-m", "support.vllm_jobs", tmp_path)
    assert ended.returncode == 0 and "Traceback" not in ended.output, ended.output[-4000:]


def test_a_server_samples_from_each_steps_policy(tmp_path, model):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enable-lora", "--max-lora-rank", "8", "--dtype", "float32", "--enforce-eager"]
    command += ["--gpu-memory-utilization", "0.2"]
    with subprocess.Popen(command, env={**os.environ, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            assert_trains_on_policy(tmp_path, vllm_mode="server", vllm_server_base_url=url, vllm_server_timeout=90)
        finally:
            server.terminate()
