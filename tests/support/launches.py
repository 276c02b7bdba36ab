"""Start a job module of this package on several ranks over loopback, and read what each rank has saved."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainer_ext

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
TIMEOUT_SECONDS = 900  # Only ends a hang. The longest launch takes a few minutes on two busy cores.

needs_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks share a CPU; hide the GPU to run it")


def job_env(**variables):
    """Return an environment in which `support` and the `trainer_ext` under test import from any directory."""
    roots = [Path(__file__).parents[1], Path(trainer_ext.__file__).parents[1]]
    roots += [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = os.pathsep.join(str(root.absolute()) for root in roots)
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(world_size):
    """Return the arguments of `python` that start the module that follows them on `world_size` ranks."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*launcher, "--nproc-per-node", str(world_size)]


def save_result(job, result):
    """Save this rank's result of a job in the working directory."""
    torch.save(result, f"{job}_{RANK}_of_{WORLD_SIZE}.pt")


def save_refusal(job, attempt):
    """Save the message of the `ValueError` that `attempt` raises, or "" if it raises none."""
    try:
        attempt()
    except ValueError as error:
        save_result(job, str(error))
    else:
        save_result(job, "")


@dataclass(frozen=True)
class Launch:
    """A launch that has ended. Its jobs ran in order, so one that crashed leaves the later ones without results."""

    folder: Path
    world_size: int
    returncode: int = 0
    output: str = ""
    timed_out: bool = False

    def result(self, job, rank=0):
        path = self.folder / f"{job}_{rank}_of_{self.world_size}.pt"
        if not path.exists():
            pytest.fail(f"Rank {rank} did not finish the job {job}:\n{self.output[-8000:]}", pytrace=False)
        return torch.load(path)

    def results(self, job):
        return [self.result(job, rank) for rank in range(self.world_size)]

    def adapter(self, job):
        return load_file(self.folder / f"{job}_{self.world_size}/adapter_model.safetensors")


def launch(folder, world_size, *arguments, **variables):
    """Run `python` with `arguments` in `folder`. `variables` are added to its environment."""
    env = job_env(TRAINER_EXT_TABLES=str(folder / "tables"), **variables)
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=folder, env=env, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # A launcher passes this on to its ranks, which a kill would leave running.
            output, _ = process.communicate()
            return Launch(folder, world_size, process.returncode, output, timed_out=True)
    return Launch(folder, world_size, process.returncode, output)


def assert_same_training(ours, job, reference, reference_job=None):
    """Assert that a job had the reference's gradient norms, and ended with its adapter."""
    reference_job = reference_job or job
    norms = ours.result(job)["grad_norm"]
    assert norms == pytest.approx(reference.result(reference_job)["grad_norm"], rel=1e-4)
    assert min(norms) > 0.01
    torch.testing.assert_close(ours.adapter(job), reference.adapter(reference_job), atol=5e-6, rtol=0)
