"""Each parallel mode on the kernels, as far as one GPU can show it: NCCL with one rank, and gloo with two.

All the selected launches start at once, so run this file without xdist.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import saved

pytestmark = pytest.mark.gpu
SECONDS = int(os.environ.get("ONE_GPU_SECONDS", 240))  # Then each process prints where it stands, and exits.
ALONE = ("alone", "none", 1)
LAUNCHES = [(mode, *pair) for mode in ("data", "expert", "fsdp") for pair in (("nccl", 1), ("gloo", 2))]
SCRIPT = Path(__file__).with_name("one_gpu_jobs.py")


class Launch:
    def __init__(self, folder, model, port, mode, backend, ranks):
        self.folder, self.ranks, self.processes = folder, ranks, []
        folder.mkdir()
        env = {**os.environ, "OMP_NUM_THREADS": "1", "TRAINER_EXT_TABLES": str(folder)}
        if backend != "none":
            # To accelerate, each process is the only one on its node, so all take the first GPU.
            env |= {"WORLD_SIZE": str(ranks), "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if mode == "fsdp":
            env |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
        # Each half of the launches compiles one job's kernels, and finds the other's in Triton's cache.
        jobs = ["grpo", "sft"] if ranks == 2 else ["sft", "grpo"]
        command = [sys.executable, SCRIPT, mode, backend, model, str(SECONDS), *jobs]
        for rank in range(ranks):
            with (folder / f"{rank}.log").open("w") as log:
                own = env | {"RANK": str(rank)} if backend != "none" else env
                self.processes.append(subprocess.Popen(command, cwd=folder, env=own, stdout=log, stderr=log))
        self.deadline = time.monotonic() + SECONDS + 10

    def wait(self):
        while None in (codes := [each.poll() for each in self.processes]) and time.monotonic() < self.deadline:
            if any(codes):
                self.deadline = min(self.deadline, time.monotonic() + 2)
            time.sleep(0.1)
        self.stop()
        if codes != [0] * self.ranks:
            logs = [(self.folder / f"{rank}.log").read_text(errors="replace")[-3000:] for rank in range(self.ranks)]
            done = sorted(path.name for path in self.folder.glob("*.pt"))
            pytest.fail("\n---\n".join([f"{self.folder.name}: exit codes {codes}, finished {done}", *logs]), False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def facts(self, job, rank=0):
        return torch.load(self.folder / f"{job}_{rank}_of_{self.ranks}.pt")

    def adapter(self, job):
        return load_file(self.folder / f"{job}_{self.ranks}/adapter_model.safetensors")


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    chosen = [item.callspec.params["launch"] for item in request.session.items if item.path == request.path]
    model, wanted = saved(folder / "model"), [ALONE, *chosen]
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in wanted]
    started = {
        each: Launch(folder / "_".join(each[:2]), model, port, *each) for each, port in zip(wanted, ports, strict=True)
    }
    yield started
    for launch in started.values():
        launch.stop()


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: "-".join(launch[:2]))
def test_a_mode_trains_and_decodes_on_the_kernels_as_one_process_does(launches, launch):
    (mode, backend, ranks), ours, alone = launch, launches[launch], launches[ALONE]
    ours.wait()
    alone.wait()
    # GRPO runs in fp32, and SFT in bf16, where a router's near ties fall either way.
    for job, error, gap in (("grpo", 2e-3, 1e-3), ("sft", 0.1, 0.1)):
        expected = alone.facts(job)
        for facts in (ours.facts(job, rank) for rank in range(ranks)):
            said = f"{job}: {facts}, and alone: {expected}"
            assert (facts["ranks"], facts["backend"]) == (ranks, backend), said
            # accelerate leaves a single process out of DDP.
            wrapper = "FSDP" if mode == "fsdp" else "DistributedDataParallel" if ranks > 1 else "Peft"
            assert facts["wrapper"].startswith(wrapper), said
            assert facts["grad_norm"] == pytest.approx(expected["grad_norm"], rel=error), said
            assert min(facts["grad_norm"]) > 0.01 and max([facts["generate_gap"], *facts["mismatch"]]) < gap, said
            if mode == "fsdp":
                assert set(facts["shares"]) == {1 / ranks}, said
            else:
                assert facts["expert_bytes"] * (ranks if mode == "expert" else 1) == expected["expert_bytes"], said
            assert bool(facts["captured"]) == (mode == "expert"), said
            assert facts["kernels"] and bool(facts["graphs"]) == (launch[:2] != ("expert", "gloo")), said
            assert any(facts["captured"]) == (launch[:2] == ("expert", "nccl")), said
        torch.testing.assert_close(ours.adapter(job), alone.adapter(job), atol=error / 20, rtol=0)
