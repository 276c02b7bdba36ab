"""Time rollouts of episodes in the real trainer, on random weights.

rate: episodes with an instant tool, beside single-turn rows of the same lengths, without the results and with them.
slow-tool: a batch whose calls are now and then slow, beside the slowest of its episodes run alone.
scaling: the host's time outside the model's forwards, as the episodes become more.

A random model writes no call, so the tokenizer spells one token in `--turn-length` as a whole call, and these are the
stop tokens. A turn's length is then geometric. The trainer reads, runs and answers those calls like any others.
"""

import argparse
import asyncio
import json
import os
import random
import string
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import resources
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from models import BYTES_PER_WEIGHT, COMMON_SETTINGS, SHAPES, build
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, PrinterCallback, Qwen3MoeConfig
from workload import GROUP, LORA_RANK, PROMPT_LENGTH

from trainer_ext import GRPOConfig, GRPOTrainer, generate
from trainer_ext.rollout import model_runner
from trainer_ext.rollout.model_runner import ModelRunner

TEMPLATE = (resources.files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
SPECIAL_TOKENS = ["<pad>", "<|im_end|>", "<|im_start|>", "<tool_response>", "</tool_response>"]
WORDS = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=2)]
RESULT_WORDS = (8, 64)  # Uniform. The template adds 12 tokens.
TEMPLATE_TOKENS = 328  # About what the tool's schema and the roles add to a prompt.
CALL_SECONDS = 0.1
SLOW_CALL_SECONDS = 5.0
SLOW_SHARE = 1 / 20


def tokenizer_of(size: int, turn_length: int) -> tuple[PreTrainedTokenizerFast, list[int]]:
    """Return a tokenizer with Qwen3's template, in which a word is a token, and the ids that spell a call."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    calls = [
        f"<tool_call>\n{json.dumps({'name': 'search', 'arguments': {'number': number}})}\n</tool_call>"
        for number in range(size // turn_length)
    ]
    pieces = [*SPECIAL_TOKENS, *sorted(split.alphabet()), *(whole.pre_tokenize_str(call)[0][0] for call in calls)]
    pieces += [piece for piece, _ in split.pre_tokenize_str(f"{TEMPLATE}\nuser\nassistant {' '.join(WORDS)}")]
    pieces = list(dict.fromkeys(pieces))
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    core.pre_tokenizer = split
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL_TOKENS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )
    first_call = len(SPECIAL_TOKENS) + len(split.alphabet())
    return tokenizer, list(range(first_call, first_call + len(calls)))


def text_of(seed: int, length: int) -> str:
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=length))


def search(number: int) -> str:
    """Find a page.

    Args:
        number: The page's number.
    """
    return text_of(number, random.Random(number).randint(*RESULT_WORDS))


def tiny_model() -> PreTrainedModel:
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48)
    return AutoModelForCausalLM.from_config(Qwen3MoeConfig(vocab_size=2048, **sizes, **experts, **COMMON_SETTINGS))


@dataclass
class Work:
    """What the engine has run. A decode step counts under the size of its batch, padding included."""

    prefill_forwards: int = 0
    decode_steps: Counter[int] = field(default_factory=Counter)
    captures: int = 0
    forward_seconds: float = 0.0

    def __str__(self) -> str:
        steps = self.decode_steps
        sizes = f" by size {dict(sorted(steps.items()))}" if len(steps) < 20 else ""
        return (
            f"{self.prefill_forwards} prefill forwards, {steps.total()} decode steps{sizes}, {self.captures} captures"
        )


@contextmanager
def counted_work() -> Iterator[Work]:
    work = Work()
    launch, prefill_chunk = ModelRunner.launch, ModelRunner._prefill_chunk

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        start = time.thread_time()
        result = function(*args)
        work.forward_seconds += time.thread_time() - start
        return result

    def count_launch(runner: ModelRunner, bindings: model_runner.Bindings, steps: int) -> Any:
        work.decode_steps[runner.batch.size] += steps
        work.captures += int(runner.use_graphs and runner.batch.graph_key not in runner.graphs)
        return timed(launch, runner, bindings, steps)

    def count_prefill(*args: Any) -> Any:
        work.prefill_forwards += 1
        return timed(prefill_chunk, *args)

    with patch.object(ModelRunner, "launch", count_launch), patch.object(ModelRunner, "_prefill_chunk", count_prefill):
        yield work


class Measured(Exception):
    """Ends `train()` before the first update."""


class RolloutsOnly(GRPOTrainer):
    """Hands itself to `measure` inside `train()`, where the piecewise CUDA graphs exist."""

    measure: Callable[["RolloutsOnly"], None]

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        self.model.train()
        self.measure(self)
        raise Measured

    def roll_out(self, rows: list[dict[str, Any]], turns: int) -> tuple[dict[str, Any], float]:
        """Return the scored batch of these rows, and the seconds of its rollout."""
        self._turn_taking.max_rounds = turns - 1
        batch = self._generate_and_score_completions(rows)
        return batch, self._metrics["train"]["rollout/seconds"][-1]


def run(options: argparse.Namespace, measure: Callable[[RolloutsOnly], None], group: int, **agent: Any) -> None:
    model = tiny_model() if options.model == "tiny" else build(options.model, options.layers)
    tokenizer, call_ids = tokenizer_of(model.config.vocab_size, options.turn_length)
    config = GRPOConfig(
        tempfile.mkdtemp(),
        max_steps=1,
        num_generations=group,
        per_device_train_batch_size=group,
        max_completion_length=16384,
        generation_kwargs={"eos_token_id": call_ids, "suppress_tokens": list(range(len(SPECIAL_TOKENS)))},
        weight_format="auto" if options.weight_format == "bf16" else options.weight_format,
        activation_checkpointing=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list(rows_of(group, group, 1))
    trainer = RolloutsOnly(
        model, no_reward, config, rows, None, tokenizer, peft_config=LoraConfig(r=LORA_RANK), **agent
    )
    trainer.measure = measure
    trainer.remove_callback(PrinterCallback)
    with suppress(Measured):
        trainer.train()


def no_reward(completions: list[Any], **_: object) -> list[float]:
    return [0.0] * len(completions)


def rows_of(num_episodes: int, group: int, length: int) -> list[dict[str, Any]]:
    return [
        {"prompt": [{"role": "user", "content": text_of(index // group, length)}], "index": index}
        for index in range(num_episodes)
    ]


def rate(options: argparse.Namespace) -> None:
    rows = rows_of(options.episodes, GROUP, PROMPT_LENGTH - TEMPLATE_TOKENS)

    def single_turn(trainer: RolloutsOnly, prompt_ids: list[list[int]], lengths: list[int]) -> float:
        start = time.perf_counter()
        output = generate(trainer.model, prompt_ids, max_new_tokens=lengths, do_sample=True, top_k=0, eos_token_id=[])
        assert list(map(len, output.completion_ids)) == lengths
        return time.perf_counter() - start

    def measure(trainer: RolloutsOnly) -> None:
        _, seconds = trainer.roll_out(rows, turns=2)
        print(f"warm-up, which compiles and captures: {seconds:.1f} s", flush=True)
        with counted_work() as work:
            batch, seconds = trainer.roll_out(rows, options.turns)
        is_present = batch["completion_mask"]
        sampled = (is_present * batch["tool_mask"]).sum(1).tolist()
        prompt_ids = [
            ids[mask.bool()].tolist() for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        ]
        metrics = {name: values[-1] for name, values in trainer._metrics["train"].items() if values}
        print(
            f"episodes: {sum(sampled) / seconds:.0f} tokens/s; {sum(sampled)} tokens in {seconds:.2f} s, longest"
            f" {max(sampled)}, and {is_present.sum() - sum(sampled)} of results; prompts of {len(prompt_ids[0])};"
            f" {metrics['tools/turns']:.2f} turns, {metrics['tools/failure_frequency']:.1%} of calls failed,"
            f" {metrics['rollout/prefix_cache_hit_rate']:.1%} cache hits; {work}",
            flush=True,
        )
        single_turn(trainer, prompt_ids, [2 + index for index in range(len(rows))])  # Meets every batch size.
        for name, lengths in (("without", sampled), ("with", is_present.sum(1).tolist())):
            with counted_work() as work:
                single_rate = sum(lengths) / single_turn(trainer, prompt_ids, lengths)
            print(f"single turn, {name} the results' length: {single_rate:.0f} tokens/s; {work}")
            print(f"episodes decode at {sum(sampled) / seconds / single_rate:.1%} of that rate", flush=True)

    run(options, measure, GROUP, tools=[search])


def slow_tool(options: argparse.Namespace) -> None:
    def delays(index: int) -> list[float]:
        rng = random.Random(index)
        return [SLOW_CALL_SECONDS if rng.random() < SLOW_SHARE else CALL_SECONDS for _ in range(options.turns - 1)]

    class Service:
        def reset(self, index: int, **_: object) -> None:
            self.delays = delays(index)

        async def search(self, number: int) -> str:
            """Find a page.

            Args:
                number: The page's number.
            """
            await asyncio.sleep(self.delays.pop(0))
            return search(number)

    def measure(trainer: RolloutsOnly) -> None:
        rows = rows_of(options.episodes, 1, 16)
        trainer.num_generations = 1
        trainer.roll_out(rows[:1], turns=1)
        start = time.process_time()
        with counted_work() as work:
            _, together = trainer.roll_out(rows, options.turns)
        print(f"{time.process_time() - start:.2f} s of CPU time, {work.forward_seconds:.2f} s in forwards; {work}")
        _, alone = trainer.roll_out([max(rows, key=lambda row: sum(delays(row["index"])))], options.turns)
        rounds = zip(*(delays(row["index"]) for row in rows), strict=True)
        print(
            f"{len(rows)} episodes: {together:.2f} s. The one with the slowest calls, alone: {alone:.2f} s. Ratio"
            f" {together / alone:.3f}. In lockstep the calls alone would take {sum(map(max, rounds)):.1f} s."
        )

    run(options, measure, 2, environment_factory=Service)


def scaling(options: argparse.Namespace) -> None:
    def measure(trainer: RolloutsOnly) -> None:
        trainer.roll_out(rows_of(GROUP, GROUP, 16), turns=2)
        for num_episodes in (options.episodes, 10 * options.episodes):
            with counted_work() as work:
                start = time.process_time()
                trainer.roll_out(rows_of(num_episodes, GROUP, 16), options.turns)
            seconds = time.process_time() - start - work.forward_seconds
            print(f"{num_episodes} episodes: {seconds:.2f} s of host time, {1e3 * seconds / num_episodes:.1f} ms each")

    torch.set_num_threads(1)  # So that a forward's time is all on the thread that calls it.
    run(options, measure, GROUP, tools=[search])


JOBS = {"rate": (rate, 8, 80), "slow-tool": (slow_tool, 4, 16), "scaling": (scaling, 4, 16)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("model", nargs="?", choices=["tiny", *SHAPES], default="tiny")
    parser.add_argument("--weight-format", choices=BYTES_PER_WEIGHT, default="bf16")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick look")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--turns", type=int, help="8 for rate, and otherwise 4")
    parser.add_argument("--turn-length", type=int, help="the mean: 80 for rate, and otherwise 16")
    options = parser.parse_args()
    job, turns, turn_length = JOBS[options.job]
    options.turns = options.turns or turns
    options.turn_length = options.turn_length or turn_length
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", vars(options), flush=True)
    job(options)
