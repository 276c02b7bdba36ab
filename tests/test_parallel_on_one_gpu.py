"""Each parallel mode on the kernels, as far as one GPU can show it: NCCL with one rank, and gloo with two.

All the selected launches start at once, so run this file without xdist.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import pytest
import torch
from support.invariance import hopper  # noqa: F401
from support.launches import Launch, free_port, job_env
from support.tiny import saved

pytestmark = pytest.mark.gpu
SECONDS = int(os.environ.get("ONE_GPU_SECONDS", 240))  # Then each rank prints its stack, and exits.


class Setup(NamedTuple):
    mode: str
    backend: str
    world_size: int

    def __str__(self):
        return f"{self.mode}-{self.backend}"


class Tolerance(NamedTuple):
    grad_norm: float
    logprob: float
    adapter: float


REFERENCE = Setup("single", "none", 1)
SETUPS = [Setup(mode, *ranks) for mode in ("data", "expert", "fsdp") for ranks in (("nccl", 1), ("gloo", 2))]
# GRPO runs in fp32, and SFT in bf16, where a router's near ties fall either way.
TOLERANCES = {"grpo": Tolerance(2e-3, 1e-3, 1e-4), "sft": Tolerance(0.1, 0.1, 5e-3)}

every_setup = pytest.mark.parametrize("setup", SETUPS, ids=str)
every_job = pytest.mark.parametrize("job", TOLERANCES)


class RunningLaunch:
    """The ranks of one setup. No launcher starts them, since it would give each a GPU of its own."""

    def __init__(self, setup, folder, model, port, jobs=None):
        self.setup = setup
        self.folder = folder
        self.processes = []
        folder.mkdir()
        env = job_env(TRAINER_EXT_TABLES=str(folder))
        if setup.mode == "fsdp":
            env |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
        # Each half of the launches compiles one job's kernels, and finds the other's in Triton's cache.
        jobs = jobs or (["grpo", "sft"] if setup.world_size == 2 else ["sft", "grpo"])
        command = [sys.executable, "-m", "support.one_gpu_jobs", setup.mode, setup.backend, model, str(SECONDS), *jobs]
        for rank in range(setup.world_size):
            if setup.backend != "none":
                # To accelerate, each rank is the only one on its node, so all take the first GPU.
                env |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(setup.world_size)}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
                env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            with (folder / f"{rank}.log").open("w") as log:
                self.processes.append(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
        self.deadline = time.monotonic() + SECONDS + 10

    def wait(self):
        """Return the launch once it has ended. A rank that fails leaves the others two seconds."""
        while time.monotonic() < self.deadline:
            codes = [process.poll() for process in self.processes]
            if None not in codes:
                break
            if any(codes):
                self.deadline = min(self.deadline, time.monotonic() + 2)
            time.sleep(0.1)
        self.stop()
        returncode = max((process.returncode for process in self.processes), key=abs)
        logs = [path.read_text(errors="replace")[-3500:] for path in sorted(self.folder.glob("*.log"))]
        return Launch(self.folder, self.setup.world_size, returncode, "\n---\n".join(logs))

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    model = saved(folder / "model")
    selected = [item.callspec.params["setup"] for item in request.session.items if item.path == request.path]
    # The sockets stay open until all are bound, so that the ports differ.
    with ExitStack() as stack:
        ports = {
            setup: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for setup in dict.fromkeys([REFERENCE, *selected])
        }
    running = {setup: RunningLaunch(setup, folder / str(setup), model, port) for setup, port in ports.items()}
    yield running
    for launch in running.values():
        launch.stop()


@every_setup
def test_every_rank_exits_cleanly(launches, setup):
    ended = launches[setup].wait()
    assert ended.returncode == 0, ended.output


@every_setup
@every_job
def test_a_mode_trains_as_one_rank_does(launches, setup, job):
    ours = launches[setup].wait()
    reference = launches[REFERENCE].wait()
    tolerance = TOLERANCES[job]
    for result in ours.results(job):
        assert result["grad_norm"] == pytest.approx(reference.result(job)["grad_norm"], rel=tolerance.grad_norm)
        assert min(result["grad_norm"]) > 0.01
    torch.testing.assert_close(ours.adapter(job), reference.adapter(job), atol=tolerance.adapter, rtol=0)


@every_setup
@every_job
def test_rollouts_have_the_logprobs_of_a_forward(launches, setup, job):
    for result in launches[setup].wait().results(job):
        assert max([result["generate_gap"], *result["mismatch"]]) < TOLERANCES[job].logprob, result


@every_setup
@every_job
def test_a_mode_wraps_and_shards_the_model(launches, setup, job):
    all_expert_bytes = launches[REFERENCE].wait().result(job)["expert_bytes"]
    for result in launches[setup].wait().results(job):
        assert (result["world_size"], result["backend"]) == (setup.world_size, setup.backend)
        if setup.mode == "fsdp":
            assert result["wrapper"].startswith("FSDP")
            assert result["local_fractions"] == {1 / setup.world_size}
        else:
            # accelerate leaves a single rank out of DDP.
            assert result["wrapper"].startswith("DistributedDataParallel" if setup.world_size > 1 else "Peft")
            num_shards = setup.world_size if setup.mode == "expert" else 1
            assert result["expert_bytes"] * num_shards == all_expert_bytes


@every_setup
@every_job
def test_decode_runs_from_cuda_graphs_unless_it_dispatches_over_gloo(launches, setup, job):
    for result in launches[setup].wait().results(job):
        assert result["uses_triton"], result
        assert bool(result["num_graphs"]) == (str(setup) != "expert-gloo"), result
        assert bool(result["decode_dispatches"]) == (setup.mode == "expert"), result
        assert bool(result["captured_dispatches"]) == (str(setup) == "expert-nccl"), result


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("setup", [Setup("data", "gloo", 2)], ids=str)
def test_batch_invariant_rollouts_are_exact_on_every_rank(setup, tmp_path):
    running = RunningLaunch(setup, tmp_path / "run", saved(tmp_path / "model"), free_port(), ["batch_invariant"])
    for result in running.wait().results("batch_invariant"):
        assert result["mismatch"] == [0, 0, 0]
        assert min(result["grad_norm"]) > 0.01
