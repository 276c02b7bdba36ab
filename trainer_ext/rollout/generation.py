"""`generate`: check the prompts and options, and hand them to the engine."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from ..layers.shards import gathered
from ..messages import InputError, say_once
from .engine import roll_out
from .sampling import Row, Sampling, row_key

MAX_SEQUENCES = 2**22  # Each is a Python object from the start, so this many take gigabytes.
HONOURED = {
    "max_new_tokens", "max_length", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p",
    "repetition_penalty", "eos_token_id", "suppress_tokens", "num_return_sequences",
}  # fmt: skip
WITHOUT_EFFECT = {
    "pad_token_id", "bos_token_id", "decoder_start_token_id", "use_cache", "disable_compile", "transformers_version",
}  # fmt: skip


@dataclass(frozen=True)
class Generation:
    """One list per completion, prompt by prompt, with the stop token and no padding."""

    completion_ids: list[list[int]]
    logprobs: list[list[float]]


def generate(
    model: Any, prompt_ids: Sequence[Sequence[int]], generation_config: GenerationConfig | None = None, **overrides: Any
) -> Generation:
    """Complete each list of token ids in `prompt_ids`.

    Options have `GenerationConfig`'s names. They come from `overrides`, then `generation_config`, then the
    model's own config, then transformers' defaults. Two more may be given in `overrides`: `seed` (by default
    drawn from torch's generator) and `kv_cache_dtype`. A log-prob is that of the full distribution at the
    given temperature, before any penalty or truncation.
    """
    seed, cache_dtype = overrides.pop("seed", None), overrides.pop("kv_cache_dtype", "auto")
    options = _model_options(model)
    options |= set_options(generation_config) if generation_config else {}
    options |= overrides
    how, copies = read_sampling(options, vocabulary_size(model)), _number(options, "num_return_sequences", 1, low=1)
    if seed is None:
        seed = 0 if how.greedy else int(torch.randint(2**62, ()))
    if len(prompt_ids) * copies > MAX_SEQUENCES:
        raise InputError(f"{len(prompt_ids) * copies:,} completions pass the limit of {MAX_SEQUENCES:,} in one call.")
    prompts = [prompt for prompt in checked_prompts(model, prompt_ids) for _ in range(copies)]
    rows = [Row(p, row_key(int(seed), index), row_limit(model, p, options)) for index, p in enumerate(prompts)]
    with gathered(model):
        if rows:
            roll_out(model, rows, how, cache_dtype)
    return Generation([row.tokens for row in rows], [row.logprobs for row in rows])


def set_options(config: GenerationConfig) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if value is not None and not name.startswith("_")}


def _model_options(model: Any) -> dict[str, Any]:
    """Return the model's generation config, less what says nothing about the tokens: its cache, and custom entries."""
    known = vars(GenerationConfig()).keys() - {"cache_implementation"}
    return {name: value for name, value in set_options(model.generation_config).items() if name in known}


def rollout_options(model: Any, options: dict[str, Any], inherit: bool) -> dict[str, Any]:
    """Complete a trainer's generation options. With no limit on their length, completions may fill the context.

    With `inherit`, the model's generation config fills what is unset, as it does in transformers' `generate`.
    """
    options = (_model_options(model) if inherit else {}) | options | {"num_return_sequences": 1}
    if "max_new_tokens" not in options and "max_length" not in options:
        if not (context := context_of(model)):
            raise InputError("The model's config gives no context length, so `max_completion_length` must be set.")
        options["max_new_tokens"] = context
    return options


def read_sampling(options: dict[str, Any], vocabulary: int) -> Sampling:
    """Refuses, by name, an option that the engine does not honour."""
    neutral = GenerationConfig._get_default_generation_params()
    for name, value in options.items():
        unchanged = value is None or value == neutral.get(name, False if hasattr(GenerationConfig(), name) else None)
        if name not in HONOURED | WITHOUT_EFFECT and not unchanged:
            raise InputError(
                f"The generation option `{name}` is not supported. These are: {', '.join(sorted(HONOURED))}."
            )
    for name in ("max_new_tokens", "max_length"):
        _number(options, name, 1, low=1)
    common = {
        "repetition_penalty": _number(options, "repetition_penalty", 1.0, low=1e-6),
        "stop_tokens": _token_ids(options, "eos_token_id", vocabulary),
        "suppress_tokens": _token_ids(options, "suppress_tokens", vocabulary),
        "min_new_tokens": _number(options, "min_new_tokens", 0),
    }
    if not options.get("do_sample"):
        return Sampling(greedy=True, **common)
    return Sampling(
        temperature=_number(options, "temperature", 1.0, low=1e-6),
        top_k=_number(options, "top_k", 0 if "top_k" in options else neutral["top_k"]),
        top_p=_number(options, "top_p", 1.0, high=1),
        min_p=_number(options, "min_p", 0.0, high=1),
        **common,
    )


def _number(options: dict[str, Any], name: str, default: Any, low: float = 0, high: float = math.inf) -> Any:
    value, whole = default if options.get(name) is None else options[name], isinstance(default, int)
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"`{name}` must be a {'whole ' * whole}number, {bounds}, not {value!r}.")
    return value


def _token_ids(options: dict[str, Any], name: str, vocabulary: int) -> tuple[int, ...]:
    given = options.get(name)
    tokens = [] if given is None else given.tolist() if hasattr(given, "tolist") else given
    tokens = tokens if isinstance(tokens, list | tuple) else [tokens]
    if not all(token is None or isinstance(token, int) for token in tokens):
        raise InputError(f"`{name}` must be token ids, not {given!r}.")
    # An id outside the vocabulary can never be drawn. Randomly initialised configs often have one.
    return tuple(token for token in tokens if token is not None and 0 <= token < vocabulary)


def vocabulary_size(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def context_of(model: Any) -> int | None:
    config = model.config.get_text_config()
    context, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    # Rotary scaling that a user switches on stretches the context, and leaves the config's own figure behind.
    stretched = int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or context or 0))
    return context and max(context, stretched)


def checked_prompts(model: Any, prompt_ids: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    vocabulary, context, prompts = vocabulary_size(model), context_of(model), []
    for index, ids in enumerate(prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else prompt_ids):
        try:
            prompt = tuple(map(operator.index, ids))
        except TypeError:
            raise InputError(f"Prompt {index} is not a list of token ids. Pass one such list per prompt.") from None
        if not prompt:
            raise InputError(f"Prompt {index} is empty.")
        if context and len(prompt) > context:
            raise InputError(f"Prompt {index} has {len(prompt)} tokens, and the model's context is {context}.")
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            token = next(token for token in prompt if not 0 <= token < vocabulary)
            raise InputError(f"Prompt {index} has the id {token}, outside the vocabulary of {vocabulary} tokens.")
        prompts.append(prompt)
    return prompts


def row_limit(model: Any, prompt: tuple[int, ...], options: dict[str, Any]) -> int:
    limit, context = options.get("max_new_tokens"), context_of(model)
    if limit is None:
        limit = 20 if options.get("max_length") is None else options["max_length"] - len(prompt)
    if limit < 1:
        raise InputError(f"A prompt of {len(prompt)} tokens leaves no room under max_length={options['max_length']}.")
    if context and len(prompt) + limit > context:
        say_once(f"Completions stop early where they reach the model's context of {context} tokens.")
        limit = max(1, context - len(prompt))
    return limit
