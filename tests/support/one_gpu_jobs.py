"""One rank of a launch that fits on one GPU. Usage: -m support.one_gpu_jobs MODE BACKEND MODEL SECONDS JOB ..."""

import faulthandler
import gc
import sys

if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(int(sys.argv[4]), exit=True)

from unittest.mock import patch

import torch
from torch import distributed as dist

from support import expert_parallel_jobs
from support.expert_parallel_jobs import expert_bytes, grpo, sft
from support.launches import WORLD_SIZE, save_result
from support.rollouts import runner_of
from support.tiny import DEVICE, forward_logprobs, logged, token_lists
from trainer_ext import generate
from trainer_ext.parallel.expert_parallel import ExpertParallel, ExpertParallelGroup
from trainer_ext.parallel.fsdp import is_sharded, sharded_layers
from trainer_ext.platforms import ops
from trainer_ext.rollout.session import release_cuda_graphs

# The first two have both trainers, both kinds of weight and both precisions, for the fewest kernels to compile.
TRAINERS = {
    "grpo": lambda model, **more: grpo("grpo", model, weight_format="fp8", beta=0.1, max_steps=3, **more),
    "sft": lambda model, **more: sft("sft", model, model_init_kwargs={"dtype": "bfloat16"}, bf16=True, **more),
    "batch_invariant": lambda model, **more: grpo(
        "batch_invariant",
        model,
        model_init_kwargs={"dtype": "bfloat16"},
        bf16=True,
        batch_invariant=True,
        max_steps=3,
        **more,
    ),
}


def train(job, model_name, backend):
    dispatch_was_captured = []
    dispatch = ExpertParallelGroup._all_gather_reduce_scatter

    def recording_dispatch(*args):
        dispatch_was_captured.append(DEVICE.type == "cuda" and torch.cuda.is_current_stream_capturing())
        return dispatch(*args)

    options = {} if backend == "none" else {"ddp_backend": backend}
    trainer = TRAINERS[job](model_name, **options)
    model = trainer.model
    (prompt,) = token_lists(5)
    with patch.object(ExpertParallelGroup, "_all_gather_reduce_scatter", recording_dispatch):
        trainer.train()
        trainer.save_model()
        sampled = generate(model, [prompt], max_new_tokens=10, eos_token_id=[])
    gaps = forward_logprobs(model, prompt, sampled.completion_ids[0]) - torch.tensor(sampled.logprobs[0])
    sharded = [weight for weight in model.parameters() if is_sharded(weight)]
    result = {
        "world_size": trainer.args.world_size,
        "backend": f"{dist.get_backend()}" if dist.is_initialized() else "none",
        "wrapper": type(trainer.model_wrapped).__name__,
        "uses_triton": ops.uses_triton(model.device),
        "num_graphs": len(runner_of(model).graphs),
        "decode_dispatches": len(dispatch_was_captured),
        "captured_dispatches": dispatch_was_captured.count(True),
        "grad_norm": logged(trainer, "grad_norm"),
        "mismatch": logged(trainer, "mismatch/max_logprob_gap"),
        "generate_gap": float(gaps.abs().mean()),
        "expert_bytes": 0 if sharded_layers(model) else expert_bytes(model),
        "local_fractions": {weight.to_local().numel() / weight.numel() for weight in sharded},
    }
    save_result(job, result)
    return trainer


def expert_parallel_on_one_rank(given):
    """A trainer makes no group for one rank. With one, NCCL's collectives go into the graphs all the same."""
    return ExpertParallel(given["args"], ExpertParallelGroup(1, given["args"].device))


def main(mode, backend, model_name, _, *jobs):
    if mode == "expert":
        expert_parallel_jobs.EXPERT_PARALLEL_SIZE = WORLD_SIZE
        if WORLD_SIZE == 1:
            ExpertParallel.if_requested = staticmethod(expert_parallel_on_one_rank)
    for job in jobs:
        trainer = train(job, model_name, backend)
        if job != jobs[-1]:
            release_cuda_graphs(trainer.model)
    gc.collect()  # NCCL cannot shut down while an earlier job's graph holds one of its collectives.
    trainer.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
