"""Open an engine on a model. Its CUDA graphs are kept from one rollout to the next, and its KV cache is not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from ..cuda_graphs.guards import fingerprint
from ..cuda_graphs.piecewise import new_prefill_runner, supports_piecewise_graphs
from ..errors import InputError
from ..kernels.attention.kv_cache import KVCachePool, block_id_dtype
from ..kernels.operands import Lora
from ..kernels.quant.quant_ref import E4M3
from ..layers.experts import expert_group_of
from ..layers.lm_head import LMHead
from ..layers.recurrent.op import recurrent_ops
from ..layers.recurrent.slots import SlotLayout
from ..log import log_once
from ..models.batch_invariance import cache_obstacle, check_batch_invariance, refuse_batch_invariance
from ..models.inspection import adapter_obstacle, base_model, experts_per_token, is_batch_invariant, logit_transform
from ..models.probe import probe
from ..parallel.fsdp import sharded_layers
from ..platforms import ops
from ..platforms.capabilities import require_fp8_hardware
from ..platforms.device import detect
from ..platforms.memory import free_memory
from .block_manager import BlockManager
from .decode_batch import DecodeBatch
from .engine import Engine, EngineStats
from .hybrid_block_manager import HybridBlockManager
from .kv_allocator import KVCacheAllocator
from .lock import rollout_lock
from .model_runner import CAPTURE_SIZES, MAX_NUM_SEQS, Bindings, ModelRunner
from .paged_attention import KVCacheSpec
from .prefill_plan import PrefillLimits
from .rollout_model import LayerRunner, RolloutModel, rollout_mode
from .sampler import sampling_bytes
from .sequence import SamplingParams
from .state_slots import SlotPool

KV_CACHE_DTYPES = {"auto": None, "fp8": E4M3}
MAX_PREFILL_TOKENS = 8192  # More gain no speed, and take more memory.
MIN_PREFILL_TOKENS = 256
MAX_KEPT_PREFILL_TOKENS = 4224  # Up to here a forward mostly waits for the host, and its graphs hold little memory.
MIN_DECODE_SEQS = 16
MIN_PREFILL_SEQS = 8
# A model with no attention is scheduled by blocks like any other. At this size, 32-bit ids reach all its chunks.
EMPTY_BLOCK_BYTES = 4096


@dataclass
class _ModelState:
    """What a model keeps between rollouts. `runner` is valid for as long as `guards` stay the same."""

    lora_buffers: dict[int, Lora] = field(default_factory=dict)
    guards: list[Any] = field(default_factory=list)
    runner: ModelRunner | None = None
    prefill_runner: LayerRunner | None = None
    is_open: bool = False


_states: WeakKeyDictionary[PreTrainedModel, _ModelState] = WeakKeyDictionary()


class KVCache:
    """Blocks, slots and their memory. Rollouts on the same weights can share one, and hit each other's tokens."""

    def __init__(self, cache_finished: bool = True) -> None:
        self.blocks = BlockManager(cache_finished)
        self.pool: KVCachePool | None = None
        self.slots: SlotPool | None = None

    def clear(self) -> None:
        """Free the memory at once, even if a traceback still refers to the pool."""
        if self.pool:
            self.pool.chunks.clear()
        if self.slots:
            self.slots.slots.clear()
        self.blocks = BlockManager(self.blocks.cache_finished)
        self.pool = None
        self.slots = None


def engine_obstacle(model: nn.Module) -> str | None:
    """Return why the engine cannot serve a transformers or PEFT model, or None."""
    with rollout_lock:
        return adapter_obstacle(model) or probe(base_model(model)).packing


def kept_prefill_runner(model: nn.Module) -> LayerRunner | None:
    """Return the piecewise graphs of rollouts outside a trainer, if they apply. They last as the decode graphs do."""
    base = base_model(model)
    state = _states.setdefault(base, _ModelState())
    is_sharded = bool(sharded_layers(base)) or expert_group_of(base).size > 1
    if not supports_piecewise_graphs(base, base.device, is_sharded):
        return None
    state.prefill_runner = state.prefill_runner or new_prefill_runner(free_memory(base.device), MAX_KEPT_PREFILL_TOKENS)
    return state.prefill_runner


def release_cuda_graphs(model: nn.Module) -> None:
    """Free a model's rollout graphs and its copy of the adapters. The next rollout makes them again."""
    _states.pop(base_model(model), None)


@contextmanager
def open_rollout_model(model: nn.Module) -> Iterator[RolloutModel]:
    """Hold the model for a rollout. Other threads' rollouts wait their turn."""
    base = base_model(model)
    with rollout_lock:
        state = _states.setdefault(base, _ModelState())
        if state.is_open:
            raise InputError(
                "This model is in the middle of a rollout, so it cannot generate. Tools and environments run during"
                " one, and so do rewards with max_staleness or dynamic_sampling. Give them a model of their own."
            )
        try:
            state.is_open = True
            with rollout_mode(base, state.lora_buffers) as rollout_model:
                yield rollout_model
        finally:
            state.is_open = False


@contextmanager
def open_engine(
    model: nn.Module,
    params: SamplingParams,
    kv_cache_dtype: str = "auto",
    record_routes: bool = False,
    cache: KVCache | None = None,
    prefill_runner: LayerRunner | None = None,
    stats: EngineStats | None = None,
) -> Iterator[Engine]:
    """Give an engine for a model that has no `engine_obstacle`. Its weights must not change meanwhile.

    Without `cache`, the KV cache is freed at the end, before an update needs the memory.
    """
    base = base_model(model)
    if kv_cache_dtype == "fp8":
        require_fp8_hardware(detect(base.device), "kv_cache_dtype=fp8", "kv_cache_dtype=auto")
    if is_batch_invariant(base):
        refuse_batch_invariance(cache_obstacle(kv_cache_dtype))
    keeps_cache = cache is not None
    cache = cache or KVCache(cache_finished=False)
    with open_rollout_model(model) as rollout_model:
        head = LMHead.of(base.get_output_embeddings(), logit_transform(base), None, is_batch_invariant(base))
        fused_layers = rollout_model.fusable_layers()
        runner = _runner_for(rollout_model, params, kv_cache_dtype, head, fused_layers)
        try:
            allocator = _attach(cache, runner, SlotLayout(recurrent_ops(base)))
            bindings = Bindings(rollout_model, head, allocator.pool, allocator.slots, fused_layers, prefill_runner)
            limits = _prefill_limits(base, allocator)
            max_num_seqs = _max_num_seqs(allocator, sampling_bytes(params, len(head.module.weight)))
            stats = stats or EngineStats()
            engine = Engine(runner, params, bindings, cache.blocks, limits, max_num_seqs, record_routes, stats)
            yield engine
            if engine.scheduler.was_short:
                log_once("The rollout's KV cache does not fit in free memory, so some sequences wait for others.")
            if engine.scheduler.was_full and max_num_seqs < MAX_NUM_SEQS:
                log_once("The logits of more sequences do not fit in free memory, so some wait for others.")
            keeps_cache = keeps_cache and not (engine.scheduler.running or engine.scheduler.waiting)
        except BaseException:
            keeps_cache = False  # Some of its blocks may never have been filled.
            raise
        finally:
            runner.batch.clear()
            if not keeps_cache:
                cache.clear()


def check_kv_cache_dtype(kv_cache_dtype: str, obstacle: str | None) -> None:
    """Refuse an unknown type, and any but auto for a model that the engine cannot serve."""
    if kv_cache_dtype not in KV_CACHE_DTYPES:
        raise InputError(f"kv_cache_dtype must be auto or fp8, not {kv_cache_dtype!r}.")
    if obstacle and kv_cache_dtype != "auto":
        raise InputError(f"kv_cache_dtype={kv_cache_dtype} needs the paged KV cache, and {obstacle}. Use auto.")


def _runner_for(
    model: RolloutModel, params: SamplingParams, kv_cache_dtype: str, head: LMHead, fused_layers: list[nn.Module]
) -> ModelRunner:
    """Return the last rollout's runner if its graphs are still right on every rank, or else a new one."""
    base = model.base
    state = _states[base]
    group = expert_group_of(base)
    guards = [
        params,
        kv_cache_dtype,
        head.transform,
        len(fused_layers),
        is_batch_invariant(base),
        *fingerprint(model.modules, model.lora_weights),
    ]
    if group.any(guards != state.guards) or state.runner is None:
        state.runner = None
        if is_batch_invariant(base):
            check_batch_invariance(base)  # Its modules or adapters may have changed since it was loaded.
        use_graphs = ops.has_graphs(base.device)
        if use_graphs and not group.capturable:
            log_once("Decoding without CUDA graphs, which is slower: a graph can hold only NCCL's collectives.")
            use_graphs = False
        spec = KVCacheSpec.of(base, KV_CACHE_DTYPES[kv_cache_dtype])
        penalized_vocab = len(head.module.weight) if params.has_penalty else 0
        batch = DecodeBatch(MAX_NUM_SEQS, spec.route_shape, penalized_vocab, block_id_dtype(base.device), base.device)
        state.runner = ModelRunner(spec, params, batch, group, use_graphs)
        state.guards = guards
    return state.runner


def _attach(cache: KVCache, runner: ModelRunner, layout: SlotLayout) -> KVCacheAllocator:
    """Point the runner's graphs at the cache's pool, and let the pool and the slots grow."""
    block_bytes = runner.spec.block_bytes or EMPTY_BLOCK_BYTES
    if cache.pool is None or cache.pool.block_bytes != block_bytes:
        cache.clear()
        if layout.places:
            cache.blocks = HybridBlockManager(cache.blocks.cache_finished)
            cache.slots = SlotPool(layout)
    pool = cache.pool = cache.pool or KVCachePool(block_bytes, runner.pool_address)
    pool.address = runner.pool_address.fill_(pool.base)
    allocator = KVCacheAllocator(pool, cache.slots)
    cache.blocks.attach(allocator)
    if not pool.chunks:  # Even a rank with no sequence needs the padding block.
        cache.blocks.add_blocks(allocator.grow(urgent=True))
    if not pool.chunks:
        raise torch.OutOfMemoryError("No memory is free for the KV cache, whatever max_new_tokens is.")
    return allocator


def _max_num_seqs(allocator: KVCacheAllocator, row_bytes: int) -> int:
    """Return the largest decode batch whose sampling fits into the allocator's headroom."""
    fitting = max(MIN_DECODE_SEQS, allocator.headroom // row_bytes)
    return max(size for size in CAPTURE_SIZES if size <= fitting)


def _prefill_limits(model: PreTrainedModel, allocator: KVCacheAllocator) -> PrefillLimits:
    """Fit a prefill chunk into the allocator's headroom.

    A token takes about four hidden states for each of its experts. A sequence takes about four copies of one layer's
    recurrent states, which may fill half of the headroom.
    """
    config = model.config.get_text_config()
    token_bytes = 4 * experts_per_token(config, default=8) * config.hidden_size * model.dtype.itemsize
    layers = allocator.slots.layout.places.values() if allocator.slots else ()
    sequence_bytes = 4 * max((sum(spec.nbytes for _, spec in places) for places in layers), default=0)
    max_num_seqs = allocator.headroom // (2 * sequence_bytes) if sequence_bytes else MAX_NUM_SEQS
    return PrefillLimits(
        min(MAX_PREFILL_TOKENS, max(MIN_PREFILL_TOKENS, allocator.headroom // token_bytes)),
        max(MIN_PREFILL_SEQS, max_num_seqs),
    )
