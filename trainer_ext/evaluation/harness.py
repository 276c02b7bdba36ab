"""lm-evaluation-harness's `hf` backend, with its tokenising and templates, on our engine and packed forward."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from tqdm.auto import tqdm

from ..layers.experts import peers_of
from ..messages import logger
from ..rollout.engine import roll_out
from ..rollout.generation import checked_prompts, context_of, read_sampling, set_options, vocabulary_size
from ..rollout.sampling import Row, row_key
from ..update.forward import can_pack, score

BATCH_TOKENS = 8192
LOOK_BACK = 16  # More tokens than the engine adds between two looks.

Pair = tuple[list[int], list[int]]


class EngineLM(HFLM):
    """Where the experts are divided, every process runs the harness, and they split each list of requests."""

    def __init__(self, model: Any, tokenizer: Any, max_length: int, kv_cache_dtype: str) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        length = min(max_length, context_of(model) or max_length)
        super().__init__(base, backend="causal", tokenizer=tokenizer, max_length=length)
        self.policy, self.kv_cache_dtype, self.packs = model.eval(), kv_cache_dtype, can_pack(model)
        self.peers = peers_of(model)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        eos = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        for indices in groups.values():
            options = dict(normalize_gen_kwargs(requests[indices[0]].args[1], self.max_gen_toks))
            until, limit = handle_stop_sequences(options.pop("until"), eos=eos), options.pop("max_gen_toks")
            options = {**set_options(self.model.generation_config), "cache_implementation": None, **options}
            prompts = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices]
            room = max(1, self.max_length - limit)
            _report_cut(sum(len(prompt) > room for prompt in prompts), len(prompts))
            ended = partial(self._has_stop_text, until)
            rows = [
                Row(prompt, row_key(index), limit, ended=ended)
                for index, prompt in zip(
                    indices, checked_prompts(self.model, [p[-room:] for p in prompts]), strict=True
                )
            ]
            how = read_sampling(options, vocabulary_size(self.model))
            own, quiet = slice(self.peers.rank, None, self.peers.size), disable_tqdm or self.peers.rank
            roll_out(self.policy, rows[own], how, self.kv_cache_dtype, progress=not quiet)
            for index, tokens in self.peers.pooled(
                [*zip(indices[own], (row.tokens for row in rows[own]), strict=True)]
            ):
                texts[index] = postprocess_generated_text(self.tok_decode(tokens), until, None)
        return texts

    def _has_stop_text(self, until: list[str], tokens: list[int]) -> bool:
        tail = self.tokenizer.decode(tokens[-LOOK_BACK - max(map(len, until), default=0) :])
        return any(text and text in tail for text in until)

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False, **_: Any) -> list[Any]:
        pairs = [(context[-max(1, self.max_length + 1 - len(ending)) :], ending) for _, context, ending in requests]
        _report_cut(sum(pair[0] != request[1] for pair, request in zip(pairs, requests, strict=True)), len(pairs))
        batches, results, peers = list(_batches(pairs)), [], self.peers
        # Each process has to run as many batches as the others.
        batches = (batches + [[0]] * (-len(batches) % peers.size))[peers.rank :: peers.size]
        for batch in tqdm(batches, "Log-likelihoods", disable=disable_tqdm or peers.rank > 0, leave=False):
            left, right = (max(len(pairs[index][side]) for index in batch) for side in (0, 1))
            ids = torch.full((len(batch), left + right), -1)
            for row, (context, ending) in zip(ids, (pairs[index] for index in batch), strict=True):
                row[left - len(context) : left + len(ending)] = torch.tensor(context + ending)
            ids = ids.to(self.device)
            scored = score(self.policy, ids.clamp(min=0), (ids >= 0).long(), right, pack=self.packs, greedy=True)
            for index, total, greedy in zip(batch, scored.logprobs.sum(1).tolist(), scored.greedy or (), strict=True):
                results.append((index, (total, greedy)))
        return [result for _, result in sorted(dict(peers.pooled(results)).items())]


def _batches(pairs: list[Pair]) -> Iterator[list[int]]:
    """Choices of one question lie together, so that they share its tokens."""
    batch: list[int] = []
    longest = 0
    for index in sorted(range(len(pairs)), key=lambda i: (len(pairs[i][0]), pairs[i][0])):
        length = sum(map(len, pairs[index]))
        if batch and (len(batch) + 1) * max(longest, length) > BATCH_TOKENS:
            yield batch
            batch, longest = [], 0
        batch.append(index)
        longest = max(longest, length)
    if batch:
        yield batch


def _report_cut(count: int, total: int) -> None:
    if count:
        logger.warning("%d of %d prompts lose their start, to fit max_model_len.", count, total)
