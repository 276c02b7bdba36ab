"""Time the generation of 32 tokens after a 65-token prompt, without and with LoRA on attention and experts."""

import argparse
import statistics
import timeit

import torch
from peft import LoraConfig, PeftModel
from transformers import PreTrainedModel

from trainer_ext import generate, load_model

PROMPT_LENGTH = 65
NEW_TOKENS = 32


def median_seconds(model: PreTrainedModel | PeftModel) -> float:
    """Return the median time of three generations, after one that warms up."""
    prompt = torch.randint(1000, 20000, (1, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    times = timeit.repeat(
        lambda: generate(model, prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS), repeat=4, number=1
    )
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    model = load_model(parser.parse_args().model)
    base = median_seconds(model)
    adapted = median_seconds(load_model(model, LoraConfig(r=8)))
    print(f"{model.device}: {base:.2f} s without LoRA, {adapted:.2f} s with it ({adapted / base:.2f}x)")


if __name__ == "__main__":
    main()
