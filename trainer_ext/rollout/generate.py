"""Complete a batch of prompts: the public `generate`, and `complete` beneath it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from ..errors import InputError
from ..log import log_once
from ..models.batch_invariance import refuse_batch_invariance
from ..models.inspection import base_model, is_batch_invariant, vocab_size_of
from ..parallel.fsdp import unsharded
from .engine import EngineStats
from .hf_generate import hf_generate
from .lock import rollout_lock
from .options import (
    explicit_options,
    lengths_by_prompt,
    max_tokens_for,
    model_options,
    number_option,
    sampling_params,
    validate_prompts,
)
from .rollout_model import LayerRunner
from .sequence import SamplingParams, Sequence, derive_seed
from .session import (
    KVCache,
    check_kv_cache_dtype,
    engine_obstacle,
    kept_prefill_runner,
    open_engine,
    open_rollout_model,
)

MAX_SEQUENCES = 2**22  # Each is a Python object from the start, so this many take gigabytes.
PROGRESS_DELAY_SECONDS = 10  # A shorter rollout shows no progress bar.

# While a trainer records a model's rollouts, `generate` offers it the sequences, the parameters and any
# `kv_cache_dtype`. It returns whether it has completed them.
stand_ins: WeakKeyDictionary[nn.Module, Callable[[list[Sequence], SamplingParams, str | None], bool]]
stand_ins = WeakKeyDictionary()


@dataclass(frozen=True)
class Generation:
    """One entry per completion, prompt by prompt. Tokens include the one that stopped it, and no padding.

    A finish reason is "stop", for a stop token or a stop string, or else "length".
    """

    completion_ids: list[list[int]]
    logprobs: list[list[float]]
    finish_reasons: list[str]


def generate(
    model: nn.Module,
    prompt_ids: Iterable[Iterable[int]],
    generation_config: GenerationConfig | None = None,
    **overrides: Any,
) -> Generation:
    """Complete each list of token ids in `prompt_ids`.

    Options have `GenerationConfig`'s names, and `presence_penalty` is vLLM's. They come from `overrides`, then
    `generation_config`, then the model's own config, then transformers' defaults. `max_new_tokens` may be a list,
    with a length for each prompt. `overrides` also take `tokenizer` (for `stop_strings`), `streamer` (for one
    completion), `seed` (by default drawn from torch's generator) and `kv_cache_dtype`.

    A log-prob is that of the full distribution at the given temperature, before any penalty or truncation. Calls from
    several threads take turns. Those of a trainer's `rollout_func` share a prefix cache, and the update replays their
    routing.
    """
    seed = overrides.pop("seed", None)
    kv_cache_dtype = overrides.pop("kv_cache_dtype", None)
    tokenizer = overrides.pop("tokenizer", None)
    streamer = overrides.pop("streamer", None)
    with rollout_lock:
        options = model_options(model) | (explicit_options(generation_config) if generation_config else {}) | overrides
        prompts = validate_prompts(model, prompt_ids)
        lengths = lengths_by_prompt(options.pop("max_new_tokens", None), len(prompts))
        params = sampling_params(options, vocab_size_of(model), getattr(tokenizer, "tokenizer", tokenizer))
        if params.stop_strings and tokenizer is None:
            raise InputError("`stop_strings` needs the model's tokenizer: pass `tokenizer`.")
        copies = number_option(options, "num_return_sequences", 1, low=1)
        if len(prompts) * copies > MAX_SEQUENCES:
            raise InputError(f"{len(prompts) * copies:,} completions pass the limit of {MAX_SEQUENCES:,} in one call.")
        if seed is None:
            seed = 0 if params.greedy else int(torch.randint(2**62, ()))
        sequences: list[Sequence] = []
        seeds = _seeds(int(seed), prompts, copies, is_batch_invariant(base_model(model)))
        for prompt, length in zip(prompts, lengths, strict=True):
            max_tokens = max_tokens_for(model, prompt, options | {"max_new_tokens": length})
            sequences += [Sequence(prompt, next(seeds), max_tokens) for _ in range(copies)]
        with nullcontext() if streamer is None else _streaming(streamer, sequences), unsharded(model):
            stand_in = stand_ins.get(base_model(model))
            if not (stand_in and stand_in(sequences, params, kv_cache_dtype)) and sequences:
                dtype = kv_cache_dtype or "auto"
                runner = kept_prefill_runner(model)
                complete(model, sequences, params, dtype, progress=streamer is None, prefill_runner=runner)
    return Generation(
        [each.output_ids for each in sequences],
        [each.logprobs for each in sequences],
        [str(each.finish_reason) for each in sequences],
    )


def _seeds(seed: int, prompts: list[tuple[int, ...]], copies: int, by_prompt: bool) -> Iterator[int]:
    """Yield each completion's seed: by its place in the call, or by its prompt and its place among that prompt's."""
    if not by_prompt:
        yield from (derive_seed(seed, index) for index in range(len(prompts) * copies))
        return
    counts: Counter[int] = Counter()
    for prompt in prompts:
        prompt_seed = derive_seed(seed, prompt)
        yield from (derive_seed(prompt_seed, counts[prompt_seed] + copy) for copy in range(copies))
        counts[prompt_seed] += copies


@contextmanager
def _streaming(streamer: BaseStreamer, sequences: list[Sequence]) -> Iterator[None]:
    """Feed a streamer as transformers does: the prompt, and then the tokens as they arrive."""
    if len(sequences) != 1:
        raise InputError(f"`streamer` takes one completion, not {len(sequences)}.")
    streamer.put(torch.tensor([sequences[0].prompt_ids]))
    sequences[0].on_tokens = lambda tokens: streamer.put(torch.tensor(tokens))
    try:
        yield
    finally:
        streamer.end()


def rollout_bar(progress: bool, total: int | None = None) -> tqdm:
    """Return a rollout's progress bar, which counts tokens."""
    disable = None if progress else True  # With None, tqdm draws only on a terminal.
    return tqdm(desc="Rollout", total=total, unit="token", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=disable)


def complete(
    model: nn.Module,
    sequences: list[Sequence],
    params: SamplingParams,
    kv_cache_dtype: str = "auto",
    record_routes: bool = False,
    progress: bool = True,
    cache: KVCache | None = None,
    prefill_runner: LayerRunner | None = None,
    stats: EngineStats | None = None,
) -> None:
    """Run the sequences to their ends, on the engine if it can serve the model.

    Under expert parallel, every rank must call this together, with or without sequences.
    """
    obstacle = engine_obstacle(model)
    check_kv_cache_dtype(kv_cache_dtype, obstacle)
    bar = rollout_bar(progress, total=sum(sequence.max_tokens for sequence in sequences))
    if obstacle:
        if is_batch_invariant(base_model(model)):
            refuse_batch_invariance(f"the model generates through transformers' cache: {obstacle}")
        name = type(base_model(model)).__name__
        log_once(f"{name} generates through transformers' cache, which is slower, because {obstacle}.")
        with bar, open_rollout_model(model) as rollout_model:
            hf_generate(model, rollout_model, sequences, params, record_routes, bar.update)
        return
    with bar, open_engine(model, params, kv_cache_dtype, record_routes, cache, prefill_runner, stats) as engine:
        for sequence in _grouped_by_prompt(sequences):
            engine.add(sequence)
        while engine.has_unfinished():
            before = engine.num_generated
            bar.total -= sum(each.max_tokens - len(each.output_ids) for each in engine.step())
            bar.update(engine.num_generated - before)


def _grouped_by_prompt(sequences: list[Sequence]) -> list[Sequence]:
    """Order the sequences so that equal prompts are adjacent, and give those one `prompt_ids` object."""
    groups = defaultdict(list)
    for sequence in sequences:
        groups[sequence.prompt_ids].append(sequence)
    for prompt_ids, group in groups.items():
        for sequence in group:
            sequence.prompt_ids = prompt_ids
    return [sequence for group in groups.values() for sequence in group]
