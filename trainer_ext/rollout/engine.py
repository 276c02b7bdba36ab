"""The rollout engine: rows in, tokens out, on the trainer's own weights."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tqdm.auto import tqdm

from ..backends import ops
from ..backends.capabilities import capability, require_fp8_hardware
from ..backends.device import detect, free_memory
from ..kernels.codes import E4M3
from ..kernels.operands import Lora
from ..kernels.pages import PAGE, Pool
from ..layers.attention import NeedsOwnAttention, attention_selected
from ..layers.experts import expert_count, experts_modules, peers_of
from ..messages import InputError, say_once
from .attention import Layout, probe
from .decoder import MOST_ROWS, Decoder
from .fallback import generate_with_cache
from .latent import latents_kept
from .mode import fingerprint, rollout_mode
from .prefill import prefill
from .sampling import Row, Sampling
from .scheduler import Running, Scheduler, continuations, pages_of, pages_to_keep, pages_wanted

STEPS_PER_LOOK = 8  # A graph runs this many steps before the host looks for rows that have stopped.
WORK_SPACE = 2 * 2**30  # Left free, at most, for a prefill chunk and the logits.
PROGRESS_AFTER_SECONDS = 10
CACHE_DTYPES = {"auto": None, "fp8": E4M3}

_engines: WeakKeyDictionary[Any, "Engine"] = WeakKeyDictionary()


@dataclass
class KeptPages:
    """One turn's keys and values, for the next turn's prompts to go on from. Valid until the weights change."""

    memory: torch.Tensor | None = None
    finished: list[Running] = field(default_factory=list)


def roll_out(
    model: Any, rows: list[Row], how: Sampling, kv_cache_dtype: str = "auto", record: bool = False,
    progress: bool = True, kept: KeptPages | None = None,
) -> None:  # fmt: skip
    """Fill in each row's tokens and log-probs, and with `record` its routes. `model` may be a PEFT model.

    If its experts are divided, all their processes must call this together, with or without rows.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if kv_cache_dtype not in CACHE_DTYPES:
        raise InputError(f"kv_cache_dtype must be auto or fp8, not {kv_cache_dtype!r}.")
    if kv_cache_dtype == "fp8":
        require_fp8_hardware(detect(base.device), "kv_cache_dtype=fp8", "kv_cache_dtype=auto")
    engine, route_type = _engines.setdefault(base, Engine()), _route_type(base) if record else None
    total = sum(row.limit for row in rows)
    bar = tqdm(
        desc="Rollout", total=total, unit="token", delay=PROGRESS_AFTER_SECONDS, leave=False, disable=not progress
    )
    with bar, rollout_mode(base, engine.adapter_copies):
        try:
            check_adapter_kind(model)
            config, index = base.config.get_text_config(), base.device.index
            with attention_selected(config), latents_kept(base), torch.accelerator.device_index(index):
                engine.prepare(base, how, CACHE_DTYPES[kv_cache_dtype], max(map(pages_of, rows), default=0))
                engine.run(base, rows, route_type, bar, kept)
        except NeedsOwnAttention as reason:
            if kv_cache_dtype != "auto":
                raise InputError(f"kv_cache_dtype=fp8 needs the paged cache, and {reason}. Use auto.") from None
            say_once(f"{type(base).__name__} generates through transformers' cache, which is slower, because {reason}.")
            generate_with_cache(model, rows, how, route_type, bar)


def drop_engine(base: Any) -> None:
    """Free a model's CUDA graphs and packed adapters. The next rollout makes them again."""
    _engines.pop(base, None)


def _route_type(model: Any) -> torch.dtype | None:
    counts = [expert_count(module) for _, module in experts_modules(model)]
    return (torch.uint8 if max(counts) <= 256 else torch.int16) if counts else None


def check_adapter_kind(model: Any) -> None:
    config = getattr(model, "active_peft_config", None)
    if config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)):
        raise NeedsOwnAttention("its adapter works on the input sequence")


class Engine:
    """What one model keeps between rollouts: packed adapters and CUDA graphs, but no keys or values."""

    layout: Layout
    decoder: Decoder

    def __init__(self) -> None:
        self.adapter_copies: dict[str, Lora] = {}
        self.baked: list[Any] = []

    def prepare(self, model: Any, how: Sampling, cache_dtype: torch.dtype | None, row_pages: int) -> None:
        baked, peers = [how, cache_dtype, *fingerprint(model)], peers_of(model)
        # NCCL needs all its processes to capture a graph at the same step.
        if not peers.any(baked != self.baked or row_pages > self.decoder.table.shape[1]):
            return
        device, self.layout = model.device, probe(model, cache_dtype)
        pool = Pool(self.layout.page_bytes, torch.zeros(1, dtype=torch.int64, device=device))
        graphed = ops.uses_triton(device) and capability(detect(device)).graphs
        if graphed and not peers.capturable:
            say_once("Decoding without CUDA graphs, which is slower: a graph can hold only NCCL's exchanges.")
            graphed = False
        self.decoder = Decoder(self.layout, pool, how, max(2048, 2 ** row_pages.bit_length()), graphed, peers)
        self.baked = baked

    def run(
        self, model: Any, rows: list[Row], route_type: torch.dtype | None, bar: tqdm, kept: KeptPages | None
    ) -> None:
        decoder, scheduler, changed = self.decoder, self._schedule(model.device, rows, kept), True
        route_type = route_type if self.layout.route_shape else None
        try:
            while decoder.peers.any(scheduler.running or scheduler.waiting):
                if changed:
                    prefill(model, self.layout, decoder.pool, fresh := scheduler.admit())
                    for prompt in fresh:
                        prompt.routes = [piece.to(route_type) for piece in prompt.routes] if route_type else []
                    decoder.load(scheduler.running)
                finished = self._decode(model, scheduler, route_type, bar)
                changed = decoder.peers.any(scheduler.grow(STEPS_PER_LOOK) or finished)
            if scheduler.held_back:
                say_once("The rollout's keys and values do not all fit in free memory, so some rows wait for others.")
            if kept and scheduler.finished:
                kept.memory, kept.finished = decoder.pool.memory, scheduler.finished
        finally:
            decoder.pool.memory = None

    def _schedule(self, device: torch.device, rows: list[Row], kept: KeptPages | None) -> Scheduler:
        """Allocate the pool, with the earlier turn's pages in it if all the rows then fit."""
        pool = self.decoder.pool
        if kept:
            old, earlier = kept.memory, continuations(rows, kept.finished)
            kept.memory, kept.finished = None, []
            pages = max(pages_to_keep(rows, earlier), 0 if old is None else len(old) - 1)
            if pages <= self._available_pages(device):
                memory = pool.allocate(pages + 1)
                if old is not None:
                    memory[: len(old)] = old
                return Scheduler(rows, pages, MOST_ROWS, earlier)
            say_once(
                "Keys and values do not fit in free memory from turn to turn, so each turn reads its prompts again."
            )
            del old
        pages = self._pool_pages(device, rows)
        pool.allocate(pages + 1)
        return Scheduler(rows, pages, MOST_ROWS, None)

    def _available_pages(self, device: torch.device) -> int:
        free = free_memory(device)
        return int(0.9 * free - min(WORK_SPACE, free // 2)) // self.layout.page_bytes

    def _decode(self, model: Any, scheduler: Scheduler, route_type: torch.dtype | None, bar: tqdm) -> bool:
        """Run a few steps, and tell whether any row has finished."""
        running, stops = list(scheduler.running), self.decoder.how.stop_tokens
        steps = min([STEPS_PER_LOOK, *(each.row.limit - len(each.row.tokens) for each in running)])
        steps = -self.decoder.peers.largest(-steps) if self.decoder.graphed else 1
        tokens, logprobs, routes = self.decoder.run(model, steps)
        routes = routes.to(route_type or routes.dtype)
        for index, (each, new, scores) in enumerate(zip(running, tokens.tolist(), logprobs.tolist(), strict=True)):
            row, count = each.row, next((i + 1 for i, token in enumerate(new) if token in stops), len(new))
            if route_type:
                row.routes = [*(row.routes if row.tokens else each.prompt.routes), routes[index, :count]]
            row.tokens += new[:count]
            row.logprobs += scores[:count]
            bar.update(count)
            if row.tokens[-1] in stops or len(row.tokens) == row.limit or (row.ended and row.ended(row.tokens)):
                bar.total -= row.limit - len(row.tokens)
                scheduler.finish(each)
        return len(scheduler.running) < len(running)

    def _pool_pages(self, device: torch.device, rows: list[Row]) -> int:
        """What the work needs, or what is free if that is less. The pool is gone before the update starts."""
        available, page_bytes = self._available_pages(device), self.layout.page_bytes
        wanted, least = pages_wanted(rows, MOST_ROWS), max(map(pages_of, rows), default=0)
        if available < least:
            raise torch.OutOfMemoryError(
                f"One row of {least * PAGE} tokens needs {least * page_bytes / 2**30:.2f} GiB of keys and values, and"
                f" {free_memory(device) / 2**30:.2f} GiB is free. Lower max_completion_length or max_new_tokens,"
                " or shorten the prompts."
            )
        return min(wanted, available)
