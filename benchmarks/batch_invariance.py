"""Check `batch_invariant` at a model's real size, with an adapter whose B is not zero. Exits with 1 if a bit differs.

gap     The update's log-probs and routes against the rollout's, with `routing_replay` off.
alone   `generate` on one prompt, against the same prompt among 511 others.

`real_step.py --set batch_invariant=True` gives the mode's cost, and `op_mismatch.py` names the ops that differ.
"""

import argparse
import gc
import sys

import torch
from mismatch import MODES, random_prompts, roll_out, score, with_adapter
from models import REFERENCE, SHAPES, build
from workload import GROUP, PROMPT_LENGTH

from trainer_ext import generate
from trainer_ext.models.inspection import vocab_size_of

MICRO_BATCH = 16


@torch.no_grad()
def check_gap(model, options: argparse.Namespace) -> tuple[bool, str]:
    prompts = random_prompts(options.prompts, PROMPT_LENGTH, vocab_size_of(model))
    rows = roll_out(model, prompts, GROUP, options.length)
    scores = [score(model, rows[start : start + MICRO_BATCH], False) for start in range(0, len(rows), MICRO_BATCH)]
    gaps = torch.cat([gaps for gaps, _ in scores])
    flips = max(float(routing.flips) for _, routing in scores)
    text = (
        f"{int(gaps.count_nonzero())} of {len(gaps)} log-probs differ, by up to {gaps.abs().max():g}; flips {flips:g}"
    )
    return not gaps.any() and flips == 0, text


def check_alone(model, options: argparse.Namespace) -> tuple[bool, str]:
    prompts = [ids[: 8 + index % 40] for index, ids in enumerate(random_prompts(512, 48, vocab_size_of(model)))]
    sampling = dict(max_new_tokens=16, do_sample=True, top_k=0, top_p=0.95, temperature=0.8, seed=0)
    together = generate(model, prompts, **sampling)
    indices = (0, 301, 511)
    num_same = 0
    for index in indices:
        alone = generate(model, [prompts[index]], **sampling)
        has_same_tokens = alone.completion_ids[0] == together.completion_ids[index]
        num_same += has_same_tokens and alone.logprobs[0] == together.logprobs[index]
    return num_same == len(indices), f"{num_same} of {len(indices)} prompts get the same tokens and log-probs alone"


CHECKS = {"gap": check_gap, "alone": check_alone}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="+", choices=["bf16", "fp8", "fp8-activations", "nvfp4", "mxfp4"])
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--shape", choices=SHAPES, default=REFERENCE)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="of a completion")
    parser.add_argument("--batch-invariant", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), *sys.argv[1:])
    passed = []
    for mode in options.modes:
        loading, _ = MODES[mode]
        model = with_adapter(build(options.shape, options.layers), batch_invariant=options.batch_invariant, **loading)
        for name in options.checks:
            is_exact, text = CHECKS[name](model, options)
            passed.append(is_exact)
            print(f"{options.shape} {mode} {name}: {text}", flush=True)
        del model
        gc.collect()
    sys.exit(0 if all(passed) else 1)
