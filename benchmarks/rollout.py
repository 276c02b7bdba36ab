"""Time rollouts alone, with rank-16 LoRA: by batch size, and with uneven lengths."""

import argparse
import random

import torch
from models import BYTES_PER_WEIGHT, REFERENCE, SHAPES, Floor, build
from peft import LoraConfig
from workload import GROUP, LORA_RANK, PROMPT_LENGTH, ceilings, now

from trainer_ext import load_model
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.model_runner import CAPTURE_SIZES
from trainer_ext.rollout.sequence import SamplingParams, Sequence
from trainer_ext.rollout.session import kept_prefill_runner


def timed(model, lengths: list[int], prompt: int = PROMPT_LENGTH) -> float:
    """Run as `generate` does. The engine learns a row's length as from a stop token: when the row gets there."""
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(20000, 100000), k=prompt)) for _ in lengths[::GROUP]]
    rows = [
        Sequence(
            prompts[index // GROUP],
            index,
            max(lengths),
            should_stop=lambda tokens, length=length: len(tokens) >= length,
        )
        for index, length in enumerate(lengths)
    ]
    start = now()
    complete(
        model, rows, SamplingParams(), record_routes=True, progress=False, prefill_runner=kept_prefill_runner(model)
    )
    return now() - start


def report(name: str, lengths: list[int], seconds: float, floors: Floor) -> None:
    floor = floors.decode(PROMPT_LENGTH, GROUP, lengths)
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(
        f"{name}: {seconds:.2f} s, {sum(lengths) / seconds:.0f} tokens/s; floor {floor:.2f} s"
        f" ({seconds / floor:.2f}x); peak {peak:.1f} GiB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight-format", choices=BYTES_PER_WEIGHT, default="fp8")
    parser.add_argument("--shape", choices=SHAPES, default=REFERENCE)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rows", type=int, nargs="+", help="only these batch sizes, and no uneven lengths")
    options = parser.parse_args()
    floors = Floor(options.shape, options.layers, options.weight_format, LORA_RANK, *ceilings())
    model = load_model(
        build(options.shape, options.layers), LoraConfig(r=LORA_RANK), weight_format=options.weight_format
    )
    print(torch.cuda.get_device_name())
    torch.cuda.reset_peak_memory_stats()
    for batch in options.rows or CAPTURE_SIZES:
        timed(model, [1] * batch, 1)  # Captures its graph.
    for batch in options.rows or (1, 8, 64, 256, 512):
        timed(model, [1] * batch)  # Captures its prefill.
        report(f"batch {batch}, 128 tokens each", [128] * batch, timed(model, [128] * batch), floors)
    if not options.rows:
        lengths = random.Random(0).choices(range(32, 2049), k=512)
        report("512 rows of 32 to 2,048 tokens", lengths, timed(model, lengths), floors)
