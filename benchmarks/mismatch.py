"""How far the update's log-probs are from the rollout's, with and without routing replay."""

import argparse
import json
from pathlib import Path

import torch
from models import REFERENCE, SHAPES, build
from peft import LoraConfig
from transformers import AutoTokenizer

from trainer_ext import load_model
from trainer_ext.layers.forward_batch import UNFORCED, stack_routes
from trainer_ext.models.inspection import base_model
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.sequence import SamplingParams, Sequence, derive_seed
from trainer_ext.scoring import forward

MODES = {
    "bf16": ({}, "auto"),
    "fp32": ({"dtype": torch.float32}, "auto"),
    "fp8": ({"weight_format": "fp8", "fp8_activations": False}, "auto"),
    "fp8-activations": ({"weight_format": "fp8", "fp8_activations": True}, "auto"),
    "fp8-cache": ({"weight_format": "fp8", "fp8_activations": False}, "fp8"),
    "nvfp4": ({"weight_format": "nvfp4"}, "auto"),
    "mxfp4": ({"weight_format": "mxfp4"}, "auto"),
}


def flips_in_effect(routes, rollout_routes, counts):
    """Count the routes that the update used and the rollout did not. The trainer counts those that it preferred."""
    differs = (stack_routes(routes.used).sort().values != rollout_routes.sort().values).any(2).float().mean(1)
    weights = counts * (rollout_routes[:, 0, 0] != UNFORCED)
    return forward.RoutingMetrics((differs * weights).sum() / weights.sum(), None)


def random_prompts(count: int, length: int, vocab_size: int = 100000) -> list[list[int]]:
    return torch.randint(vocab_size, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


def with_adapter(model, **loading):
    """Load the model with LoRA of rank 16 whose B is not zero."""
    model = load_model(model, LoraConfig(r=16), **loading)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    return model


def roll_out(model, prompts: list[list[int]], group: int, length: int, cache="auto", stops=()) -> list[Sequence]:
    rows = [
        Sequence(tuple(prompt), derive_seed(i, copy), length)
        for i, prompt in enumerate(prompts)
        for copy in range(group)
    ]
    complete(model, rows, SamplingParams(stop_token_ids=stops), cache, record_routes=True, progress=False)
    return rows


def score(model, rows: list[Sequence], replay: bool) -> tuple[torch.Tensor, forward.RoutingMetrics]:
    """Return the update's log-prob of each sampled token less the rollout's, and the routing metrics."""
    left = max(len(row.prompt_ids) for row in rows)
    length = max(len(row.output_ids) for row in rows)
    ids = torch.full((len(rows), left + length), -1)
    for line, row in zip(ids, rows, strict=True):
        line[left - len(row.prompt_ids) : left + len(row.output_ids)] = torch.tensor([*row.prompt_ids, *row.output_ids])
    ids = ids.to(model.device)
    routes = [torch.cat(row.routes) for row in rows if row.routes]
    scoring = forward.ScoringOptions(routes=routes, replay=replay, with_routing_metrics=True)
    scored = forward.score_completions(base_model(model), ids.clamp(min=0), ids >= 0, length, scoring)
    logprobs = scored.logprobs.detach()[ids[:, left:] >= 0].double().cpu()
    return logprobs - torch.tensor([x for row in rows for x in row.logprobs]), scored.routing


@torch.no_grad()
def measure(model, rows: list[Sequence]) -> str:
    cells = []
    for replay in (False, True):
        gaps, routing = score(model, rows, replay)
        cells += [f"{(gaps.expm1() - gaps).mean():.1e}", f"{gaps.abs().max():.3f}", f"{routing.flips:.1%}"]
    return " | ".join([str(len(gaps)), *cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=MODES)
    parser.add_argument("--shape", choices=SHAPES, default=REFERENCE, help="with random weights and prompts")
    parser.add_argument("--model", help="a real model, in place of the shape")
    parser.add_argument("--questions", type=Path, help="with --model: JSON lines that each have a `question`")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    forward.routing_metrics = flips_in_effect
    stops = ()
    prompts = random_prompts(options.prompts, 512)
    if options.model:
        tokenizer, lines = AutoTokenizer.from_pretrained(options.model), options.questions.read_bytes().splitlines()
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines[: options.prompts]]
        prompts, stops = (
            tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"],
            (tokenizer.eos_token_id,),
        )
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    print("| mode | tokens | KL | largest gap | flipped routes | with replay: KL | largest gap | flipped routes |")
    for mode in options.modes:
        loading, cache = MODES[mode]
        model = with_adapter(options.model or build(options.shape, options.layers), **loading)
        rows = roll_out(model, prompts, options.group, options.length, cache, stops)
        print(f"| {mode} | {measure(model, rows)} |", flush=True)
        del model
