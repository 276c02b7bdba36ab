"""One process of a launch that fits on one GPU. Usage: one_gpu_jobs.py MODE BACKEND MODEL SECONDS JOB ..."""

import faulthandler
import sys

if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(int(sys.argv[4]), exit=True)

from unittest.mock import patch

import torch
from torch import distributed as dist

from support import expert_parallel_jobs
from support.expert_parallel_jobs import RANK, RANKS, expert_bytes, grpo, sft
from support.tiny import DEVICE, forward_logprobs, logged, token_lists
from trainer_ext import generate
from trainer_ext.parallel import expert_group as expert_group
from trainer_ext.parallel.fsdp_layers import sharded_layers
from trainer_ext.parallel.fsdp_shard import is_sharded
from trainer_ext.platforms import ops
from trainer_ext.rollout import engine
from trainer_ext.trainers import hf_hooks as base

# Between them they have both trainers, both kinds of weight and both precisions, for the fewest kernels to compile.
JOBS = {
    "grpo": lambda model, **more: grpo("grpo", model, weight_format="fp8", beta=0.1, max_steps=3, **more),
    "sft": lambda model, **more: sft("sft", model, model_init_kwargs={"dtype": "bfloat16"}, bf16=True, **more),
}


def train(job, model, backend):
    captured, exchange = [], expert_group.Group._gather_and_scatter

    def noted(*args):
        captured.append(DEVICE.type == "cuda" and torch.cuda.is_current_stream_capturing())
        return exchange(*args)

    trainer = JOBS[job](model, **{"ddp_backend": backend} if backend != "none" else {})
    with patch.object(expert_group.Group, "_gather_and_scatter", noted):
        trainer.train()
        trainer.save_model()
        (prompt,) = token_lists(5)
        sampled = generate(trainer.model, [prompt], max_new_tokens=10, eos_token_id=[])
    gaps = forward_logprobs(trainer.model, prompt, sampled.completion_ids[0]) - torch.tensor(sampled.logprobs[0])
    layers = sharded_layers(trainer.model)
    facts = {
        "ranks": trainer.args.world_size, "backend": f"{dist.get_backend()}" if dist.is_initialized() else "none",
        "wrapper": type(trainer.model_wrapped).__name__, "kernels": ops.uses_triton(trainer.model.device),
        "graphs": len(engine._engines[trainer.model.get_base_model()].decoder.graphs), "captured": captured,
        "grad_norm": logged(trainer, "grad_norm"), "mismatch": logged(trainer, "mismatch/max_logprob_gap"),
        "generate_gap": float(gaps.abs().mean()), "expert_bytes": 0 if layers else expert_bytes(trainer.model),
        "shares": [each.to_local().numel() / each.numel() for each in trainer.model.parameters() if is_sharded(each)],
    }  # fmt: skip
    torch.save(facts, f"{job}_{RANK}_of_{RANKS}.pt")
    return trainer


def main(mode, backend, model, _, *jobs):
    if mode == "expert":
        expert_parallel_jobs.SIZE = RANKS
        # The product needs no group for one process. With one, NCCL's exchanges go into the graphs all the same.
        if RANKS == 1:
            base.peers_for = lambda given: expert_group.Group(1, given["args"].device)
    for job in jobs:
        trainer = train(job, model, backend)
        if job != jobs[-1]:
            engine.drop_engine(trainer.model.get_base_model())
    trainer.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
