"""A launch on two nodes, which are two launchers on loopback, trains, is stopped and resumes."""

import subprocess
import sys

import pytest
import yaml
from safetensors.torch import load_file
from support.launches import free_port, job_env
from support.runs import assert_same_weights, checkpoints, one_layer
from support.tiny import prompts, saved

REWARD = """
import os, signal, time

def even(completion_ids, trainer_state, **_):
    if os.environ["STOP_AT"] == str(trainer_state.global_step) and os.environ["RANK"] == "1":
        # As a scheduler does: the launcher gets the signal, and passes it on.
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(3)
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
"""
RECIPE = {
    "model_name_or_path": "base",
    "dataset_name": "rows.jsonl",
    "reward_funcs": ["reward.even"],
    "use_peft": True,
    "use_cpu": True,
    "learning_rate": 0.01,
    "max_steps": 12,
    "per_device_train_batch_size": 2,
    "num_generations": 2,
    "num_iterations": 2,
    "max_completion_length": 6,
    "disable_tqdm": True,
}


def launch(*flags, stop_at=None):
    """Return the exit status of each node's launcher."""
    port = free_port()
    env = job_env(CUDA_VISIBLE_DEVICES="", STOP_AT=str(stop_at))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_machines", "2"]
    launcher += ["--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    command = ["-m", "trainer_ext", "grpo", "--config", "recipe.yaml", *flags]
    nodes = [subprocess.Popen([*launcher, "--machine_rank", rank, *command], env=env) for rank in "01"]
    try:
        return [node.wait(timeout=400) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_two_nodes_train_stop_and_resume_to_the_unbroken_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("base", one_layer())
    prompts(6).to_json("rows.jsonl")
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))

    assert launch("--output_dir", "unbroken") == [0, 0]
    # An epoch has six steps. The stop falls in the second, between two steps on the same rollouts.
    assert 0 not in launch("--output_dir", "run", stop_at=8)
    assert checkpoints(tmp_path / "run") == ["checkpoint-9"]
    assert (tmp_path / "run/checkpoint-9/rollouts_1_of_2.pt").exists()
    assert launch("--output_dir", "run", "--resume_from_checkpoint", "true") == [0, 0]

    resumed = load_file("run/adapter_model.safetensors")
    assert_same_weights(resumed, load_file("unbroken/adapter_model.safetensors"))
    stopped = load_file("run/checkpoint-9/adapter_model.safetensors")
    assert max((resumed[name] - stopped[name]).abs().max() for name in resumed) > 1e-4
