"""Time rollouts alone, on the reference model with rank-16 LoRA: by batch size, and with uneven lengths."""

import argparse
import random

import torch
from workload import BYTES_PER_WEIGHT, GROUP, PROMPT_LENGTH, ceilings, decode_bytes, lora, now, qwen3_30b

from trainer_ext import load_model
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.model_runner import CAPTURE_SIZES
from trainer_ext.rollout.sequence import SamplingParams, Sequence


def timed(model, lengths: list[int], prompt: int = PROMPT_LENGTH) -> float:
    """The engine learns a row's length as it would from a stop token: when the row gets there."""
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
    complete(model, rows, SamplingParams(), record_routes=True, progress=False)
    return now() - start


def floor_s(lengths: list[int], bandwidth: float) -> float:
    """Decode's reads, summed over the rows alive at each token."""
    total = 0.0
    for written in range(max(lengths)):
        alive = [index for index, length in enumerate(lengths) if length > written]
        cached = len({index // GROUP for index in alive}) * PROMPT_LENGTH + len(alive) * written
        total += decode_bytes(options.layers, options.weight_format, 16, len(alive), cached)
    return total / bandwidth / 1e6


def report(name: str, lengths: list[int], seconds: float, bandwidth: float) -> None:
    floor, peak = floor_s(lengths, bandwidth), torch.cuda.max_memory_allocated() / 2**30
    print(
        f"{name}: {seconds:.2f} s, {sum(lengths) / seconds:.0f} tokens/s; floor {floor:.2f} s"
        f" ({seconds / floor:.2f}x); peak {peak:.1f} GiB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight-format", choices=BYTES_PER_WEIGHT, default="fp8")
    parser.add_argument("--layers", type=int, default=48)
    options, (bandwidth, _) = parser.parse_args(), ceilings()
    model = load_model(qwen3_30b(options.layers), lora(16), weight_format=options.weight_format)
    print(torch.cuda.get_device_name())
    torch.cuda.reset_peak_memory_stats()
    for batch in CAPTURE_SIZES:
        timed(model, [1] * batch, 1)  # Captures its graph.
    for batch in (1, 8, 64, 256, 512):
        report(f"batch {batch}, 128 tokens each", [128] * batch, timed(model, [128] * batch), bandwidth)
    lengths = random.Random(0).choices(range(32, 2049), k=512)
    report("512 rows of 32 to 2,048 tokens", lengths, timed(model, lengths), bandwidth)
