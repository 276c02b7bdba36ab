"""Data parallel, with two gloo ranks on loopback."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

SECONDS_AFTER_A_KILL = 40  # As the docs state.
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def test_two_ranks_train_as_one_process_does_and_resume_after_a_kill(tmp_path):
    def run(launcher, *jobs):
        command = [sys.executable, *launcher, Path(__file__).with_name("data_parallel_jobs.py"), tmp_path, *jobs]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=env, timeout=300).returncode

    def changes(job, rank=0, ranks=2):
        return torch.load(tmp_path / f"{job}_{rank}_of_{ranks}.pt")

    jobs = "sft", "fp8", "grpo", "accumulated", "disjoint"
    assert run([], *jobs) == 0
    # One rank gets SIGTERM, and both save. They resume from that, and then it is killed.
    assert run(TWO_RANKS, *jobs, "stopped", "killed") != 0
    assert time.time() - float((tmp_path / "killed_at").read_text()) < SECONDS_AFTER_A_KILL
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert run(TWO_RANKS, "refusals", "failures", "resumed") == 0

    for job in jobs:
        torch.testing.assert_close(changes(job), changes(job, rank=1), atol=0, rtol=0)
    for job in jobs[:4]:
        torch.testing.assert_close(changes(job), changes(job, ranks=1), atol=2e-6, rtol=1e-3)
        assert all(change.abs().max() > 1e-4 for change in changes(job).values())
    torch.testing.assert_close(changes("resumed"), changes("grpo"), atol=1e-7, rtol=0)
    # An expert that is idle on a rank still gets the other rank's gradient there.
    name = next(name for name in changes("disjoint") if "experts.lora_A" in name)
    moved = [changes("disjoint", ranks=ranks)[name].view(4, -1).any(1).tolist() for ranks in (1, 2)]
    assert moved == [[True, True, False, False], [True] * 4]
