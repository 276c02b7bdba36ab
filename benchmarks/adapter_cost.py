"""Seconds to generate 32 tokens after a 65-token prompt, without and with LoRA on attention and experts."""

import argparse
import statistics
import timeit

import torch
from peft import LoraConfig

from trainer_ext import generate, load_model


def seconds(model) -> float:
    prompt = torch.randint(1000, 20000, (1, 65), generator=torch.Generator().manual_seed(0))
    times = timeit.repeat(lambda: generate(model, prompt, max_new_tokens=32, min_new_tokens=32), repeat=4, number=1)
    return statistics.median(times[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    model = load_model(parser.parse_args().model)
    plain, adapted = seconds(model), seconds(load_model(model, LoraConfig(r=8)))
    print(f"{model.device}: {plain:.2f} s without LoRA, {adapted:.2f} s with it ({adapted / plain:.2f}x)")
