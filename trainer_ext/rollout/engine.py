"""The rollout engine: rows in, tokens out, on the trainer's own weights."""

from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tqdm.auto import tqdm

from ..backends import ops
from ..backends.capabilities import require_fp8_hardware
from ..backends.device import detect, free_memory
from ..kernels.operands import Lora
from ..kernels.pages import PAGE, Pool
from ..kernels.quant.quant_ref import E4M3
from ..layers.attention import NeedsOwnAttention, attention_selected
from ..layers.experts import expert_count, is_experts, peers_of
from ..layers.marks import fingerprint
from ..messages import InputError, say_once
from ..replay.layers import LayerGraphs
from .attention import Layout, probe
from .decoder import MOST_ROWS, Decoder, Steps
from .fallback import generate_with_cache
from .latent import latents_kept
from .mode import rollout_mode
from .prefill import prefill
from .sampling import Row, Sampling
from .scheduler import Running, Scheduler, continuations, pages_of, pages_to_keep, pages_wanted

STEPS_PER_LOOK = 4  # A graph runs this many steps before the host looks for rows that have stopped.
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
    progress: bool = True, kept: KeptPages | None = None, graphs: LayerGraphs | None = None,
) -> None:  # fmt: skip
    """Fill in each row's tokens and log-probs, and with `record` its routes. `model` may be a PEFT model.

    If its experts are divided, all their processes must call this together, with or without rows. `graphs` serve
    the prefill, and pay only for a caller who comes back.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if kv_cache_dtype not in CACHE_DTYPES:
        raise InputError(f"kv_cache_dtype must be auto or fp8, not {kv_cache_dtype!r}.")
    if kv_cache_dtype == "fp8":
        require_fp8_hardware(detect(base.device), "kv_cache_dtype=fp8", "kv_cache_dtype=auto")
    engine, total = _engines.setdefault(base, Engine()), sum(row.limit for row in rows)
    bar = tqdm(
        desc="Rollout", total=total, unit="token", delay=PROGRESS_AFTER_SECONDS, leave=False, disable=not progress
    )
    with bar, rollout_mode(base, engine.adapter_copies) as modules:
        route_type = _route_type(modules) if record else None
        try:
            check_adapter_kind(model)
            config, index = base.config.get_text_config(), base.device.index
            with attention_selected(config), latents_kept(base), torch.accelerator.device_index(index):
                engine.prepare(base, modules, how, CACHE_DTYPES[kv_cache_dtype], max(map(pages_of, rows), default=0))
                engine.run(base, rows, route_type, bar, kept, graphs)
        except NeedsOwnAttention as reason:
            if kv_cache_dtype != "auto":
                raise InputError(f"kv_cache_dtype=fp8 needs the paged cache, and {reason}. Use auto.") from None
            say_once(f"{type(base).__name__} generates through transformers' cache, which is slower, because {reason}.")
            generate_with_cache(model, rows, how, route_type, bar)


def drop_engine(base: Any) -> None:
    """Free a model's CUDA graphs and packed adapters. The next rollout makes them again."""
    _engines.pop(base, None)


def _route_type(modules: list[Any]) -> torch.dtype | None:
    counts = [expert_count(module) for module in modules if is_experts(module)]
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
        self.adapter_copies: dict[int, Lora] = {}
        self.baked: list[Any] = []

    def prepare(
        self, model: Any, modules: list[Any], how: Sampling, cache_dtype: torch.dtype | None, row_pages: int
    ) -> None:
        baked, peers = [how, cache_dtype, *fingerprint(modules)], peers_of(model)
        # NCCL needs all its processes to capture a graph at the same step.
        if not peers.any(baked != self.baked or row_pages > self.decoder.table.shape[1]):
            return
        device, self.layout = model.device, probe(model, cache_dtype)
        pool = Pool(self.layout.page_bytes, torch.zeros(1, dtype=torch.int64, device=device))
        graphed = ops.has_graphs(device)
        if graphed and not peers.capturable:
            say_once("Decoding without CUDA graphs, which is slower: a graph can hold only NCCL's exchanges.")
            graphed = False
        self.decoder = Decoder(self.layout, pool, how, max(2048, 2 ** row_pages.bit_length()), graphed, peers)
        self.baked = baked

    def run(
        self, model: Any, rows: list[Row], route_type: torch.dtype | None, bar: tqdm, kept: KeptPages | None,
        graphs: LayerGraphs | None,
    ) -> None:  # fmt: skip
        decoder, scheduler, changed = self.decoder, self._schedule(model.device, rows, kept), True
        route_type, peers, unread = route_type if self.layout.route_shape else None, decoder.peers, deque[Steps]()
        try:
            while peers.any(scheduler.running or scheduler.waiting):
                if changed:
                    with graphs.playing(model) if (fresh := scheduler.admit()) and graphs else nullcontext():
                        prefill(model, self.layout, decoder.pool, fresh)
                    for prompt in fresh:
                        prompt.routes = [piece.to(route_type) for piece in prompt.routes] if route_type else []
                    decoder.load([each for each in scheduler.running if each.left])
                if decoder.size:
                    steps = min([STEPS_PER_LOOK, *(each.left for each in decoder.batch)])
                    unread.append(decoder.launch(model, -peers.largest(-steps) if decoder.graphed else 1))
                changed = not all(each.left for each in decoder.batch)
                # The graphs stay one look ahead, so that the device never waits for the host.
                while len(unread) > bool(decoder.graphed and decoder.size):
                    changed |= self._read(unread.popleft(), scheduler, route_type, bar)
                changed = peers.any(scheduler.grow(STEPS_PER_LOOK) or changed)
            if scheduler.held_back:
                say_once("The rollout's keys and values do not all fit in free memory, so some rows wait for others.")
            if kept and scheduler.finished:
                kept.memory, kept.finished = decoder.pool.memory, scheduler.finished
        finally:
            decoder.pool.memory, decoder.batch = None, []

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

    def _read(self, steps: Steps, scheduler: Scheduler, route_type: torch.dtype | None, bar: tqdm) -> bool:
        """Add the steps' tokens to the rows that still run, and tell whether any has finished."""
        (tokens, logprobs, routes), running, written = steps.wait(), set(scheduler.running), 0
        stops, routes = set(self.decoder.how.stop_tokens), routes.to(route_type or routes.dtype, copy=True)
        for each, new, scores, piece in zip(steps.batch, tokens.tolist(), logprobs.tolist(), routes, strict=True):
            if each not in running:
                continue
            row, each.ahead = each.row, each.ahead - len(new)
            if stopped := not stops.isdisjoint(new):
                count = next(index + 1 for index, token in enumerate(new) if token in stops)
                new, scores, piece = new[:count], scores[:count], piece[:count]
            if route_type:
                row.routes = row.routes if row.tokens else list(each.prompt.routes)
                row.routes.append(piece)
            row.tokens += new
            row.logprobs += scores
            written += len(new)
            if stopped or len(row.tokens) == row.limit or (row.ended and row.ended(row.tokens)):
                bar.total -= row.limit - len(row.tokens)
                scheduler.finish(each)
        bar.update(written)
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
