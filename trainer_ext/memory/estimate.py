"""The memory that a LoRA run needs on each GPU, worked out from the model's config alone."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from fnmatch import translate
from itertools import chain
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import InputError
from ..kernels.attention.kv_cache import BLOCK_SIZE
from ..kernels.gemm.config import WEIGHT_BYTES
from ..kernels.sparse_attention.operands import IndexCacheSpec
from ..layers.experts import experts_modules
from ..layers.lm_head import LM_HEAD_BYTES
from ..layers.overrides import HFModule, override_of
from ..layers.parameter_ref import ParameterRef
from ..layers.recurrent.op import recurrent_ops
from ..layers.recurrent.slots import SlotLayout
from ..loading.expert_rank import with_expert_rank
from ..loading.patterns import LoraSizes
from ..loading.placement import host_tables
from ..loading.quantize import kernel_weights, weights_to_quantize
from ..loading.source import ModelSource
from ..loading.target_search import find_targets
from ..loading.targets import check_ranks
from ..models.inspection import attention_obstacle, experts_per_token
from ..models.specs import spec_of
from ..rollout.kv_allocator import MARGIN
from ..rollout.model_runner import MAX_NUM_SEQS
from .plan import ACTIVATIONS, EMBEDDINGS, OFFLOAD_CHOICES, OPTIMIZER, choose_offload
from .workload import Workload

# Copies of one layer's routed tokens that are alive at once. Under expert parallel, the all-to-all holds them as sent
# and as received, in each direction.
ROUTED_COPIES = 6
ROUTED_COPIES_EXPERT_PARALLEL = 10
CONTEXT_BYTES = 2**30  # The driver's context, the libraries' workspace and the allocator's slack.
FP32_BYTES = 4


def weight_formats(source: ModelSource, model: PreTrainedModel, format: str) -> dict[str, str]:
    """Return the format of each weight that would be quantized, without reading the checkpoint's tensors.

    A load goes by the tensors. This goes by the config's lists of layers, which each tool spells in its own way.
    """
    scheme = source.scheme
    if format == "bf16":
        return {}
    if scheme is None:
        return dict.fromkeys(weights_to_quantize(model, format), format)
    settings: Any = source.quantization
    settings = settings.get("quantization", settings)
    try:
        lists = (settings.get(key) or () for key in ("modules_to_not_convert", "ignore", "exclude_modules"))
        # Publishers do not list the layers that their model always keeps in a wider type.
        entries = chain(*lists, model._keep_in_fp32_modules or ())
        stays_float = re.compile("|".join(map(_layer_pattern, entries)) or "$^")
        layers = settings.get("quantized_layers") or {}
        by_layer = {_from_layer(path): str(entry["quant_algo"]) for path, entry in layers.items()}
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise InputError(f"The lists of layers in the quantization settings are malformed: {error!r}") from error
    experts = dict(experts_modules(model))
    formats = {}
    for name in kernel_weights(model):
        path = name.rpartition(".")[0]
        if path in experts:
            formats[name] = scheme.format
        elif by_layer:
            algorithm = by_layer.get(_from_layer(path))
            if algorithm:
                formats[name] = "nvfp4" if "NVFP4" in algorithm else "fp8"
        elif not stays_float.search(path):
            formats[name] = "fp8" if settings.get("quant_method") == "fp8" else scheme.format
    return formats


def _from_layer(path: str) -> str:
    """Drop what comes before `layers`, which transformers may have renamed."""
    return re.sub(r"^.*?\.(?=layers\.)", "", path)


def _layer_pattern(entry: str) -> str:
    """Return a regular expression for a listed module and everything inside it."""
    if entry.startswith("re:"):
        return f"^(?:{entry.removeprefix('re:')})"
    glob = _from_layer(entry)
    return rf"(?:^|\.)(?:{translate(glob)}|{translate(f'{glob}.*')})"


class ActivationBytes(NamedTuple):
    """What an update's forward and backward need: every layer's input, and the work of one layer and of the head."""

    saved_inputs: int
    workspace: int


def activation_bytes(model: PreTrainedModel, tokens: int, ranks: int = 1) -> ActivationBytes:
    """Return the bytes for a forward of `tokens`, under activation checkpointing."""
    config = model.config.get_text_config()
    hidden_states = tokens * getattr(config, "hidden_size", 0) * model.dtype.itemsize
    residual_streams = getattr(config, "hc_count", None) or getattr(config, "hc_mult", 1)
    routed_copies = ROUTED_COPIES if ranks == 1 else ROUTED_COPIES_EXPERT_PARALLEL
    return ActivationBytes(
        saved_inputs=hidden_states * residual_streams * getattr(config, "num_hidden_layers", 0),
        workspace=hidden_states * routed_copies * experts_per_token(config, default=4) + LM_HEAD_BYTES,
    )


def embedding_obstacle(model: PreTrainedModel) -> str | None:
    """Return why the host cannot hold the model's input embeddings, even if they are frozen, or None."""
    embedding = model.get_input_embeddings()
    if type(embedding) is not nn.Embedding or override_of(embedding) or embedding.max_norm is not None:
        return "they are not a plain `nn.Embedding`"
    if sum(weight is embedding.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1:
        return "the LM head is tied to them"
    return None if spec_of(model.config).tested else "the model's own code may read their weight"


def plan_offload(
    model: PreTrainedModel, formats: dict[str, str], workload: Workload, memory: float | None
) -> dict[str, float]:
    """Return the bytes of each part that a trainer would offload, on a GPU of `memory`."""
    estimate = estimate_memory(model, formats, workload, 0)
    sizes: dict[str, float] = {ACTIVATIONS: activation_bytes(model, workload.micro_batch_tokens).saved_inputs}
    if workload.ranks == 1:
        sizes[OPTIMIZER] = estimate["optimizer"] * 2 / 3  # The gradients stay.
        if not embedding_obstacle(model):
            sizes[EMBEDDINGS] = model.get_input_embeddings().weight.nbytes
    parts = workload.cpu_offload
    if parts is None:
        parts = choose_offload(sum(estimate.values()) - memory, sizes) if memory and workload.ranks == 1 else []
    return {part: sizes[part] for part in OFFLOAD_CHOICES if part in parts and part in sizes}


def completions_that_fit(
    model: PreTrainedModel,
    formats: dict[str, str],
    workload: Workload,
    memory: float | None,
    offloaded: Mapping[str, float] | None = None,
) -> int:
    """Return how many rows of the full length the engine runs at once. It queues the others."""
    most = min(workload.completions, MAX_NUM_SEQS)
    if memory is None:
        return most
    fixed = estimate_memory(model, formats, workload, 0, offloaded)
    room = (1 - MARGIN) * (memory - fixed["weights"] - fixed["adapters"] - fixed["optimizer"] - CONTEXT_BYTES)
    return max(1, bisect_right(range(1, most + 1), room, key=lambda rows: _rollout_bytes(model, workload, rows)))


def _rollout_bytes(model: PreTrainedModel, workload: Workload, rows: int) -> float:
    """Return the bytes of these rows' cache. The paged one holds a prompt's keys and values once for its group."""
    shared = 0.0
    if not attention_obstacle(model):
        shared = cache_bytes(model, workload.prompt_tokens) - cache_bytes(model, 0)
    return rows * (cache_bytes(model, workload.tokens) - shared) + workload.num_groups(rows) * shared


def estimate_memory(
    model: PreTrainedModel,
    formats: dict[str, str],
    workload: Workload,
    running: int,
    offloaded: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Return bytes on the GPU by use, for the default LoRA targets, Adam and activation checkpointing.

    `model` has its fast paths, and `formats` come from `weight_formats`. The cache holds `running` rows, with their
    recurrent states. It is gone before the update, whose workspace reuses it. `offloaded` comes from
    `plan_offload`.
    """
    offloaded = offloaded or {}
    ranks = workload.ranks
    itemsize = model.dtype.itemsize
    lora = LoraConfig(r=workload.lora_rank)
    check_ranks(lora)
    sizes = LoraSizes(with_expert_rank(lora, workload.lora_expert_rank))
    targets = find_targets(lora, model)
    adapted_names = targets.parameters | {f"{name}.weight" for name in targets.modules}
    experts = dict(experts_modules(model))
    on_host = host_tables(model)
    weights = 0.0
    adapted = 0.0
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        if path in on_host:
            continue
        local_fraction = 1 / ranks if path in experts else 1
        in_fp32 = any(pattern in name for pattern in model._keep_in_fp32_modules_strict or ())
        format = formats.get(name) or ("fp32" if in_fp32 or itemsize == FP32_BYTES else "bf16")
        weights += local_fraction * parameter.numel() * WEIGHT_BYTES[format]
        if name in adapted_names:
            count, out_features, in_features = ParameterRef.of(model, name).stack_shape
            adapted += local_fraction * count * sizes.ranks.value(name) * (out_features + in_features)
    activations = sum(activation_bytes(model, workload.micro_batch_tokens, ranks)) - offloaded.get(ACTIVATIONS, 0)
    cache = _rollout_bytes(model, workload, running)
    return {
        "weights": weights - offloaded.get(EMBEDDINGS, 0),
        "adapters": adapted * (FP32_BYTES + itemsize),
        # The gradient, and Adam's two moments.
        "optimizer": adapted * FP32_BYTES * 3 - offloaded.get(OPTIMIZER, 0),
        "kv_cache": cache,
        "work_space": max(0, activations - cache) + CONTEXT_BYTES,
    }


def host_bytes(model: PreTrainedModel) -> int:
    """Return the bytes of the tables that each process keeps in host memory."""
    return sum(model.get_parameter(f"{path}.weight").nbytes for path in host_tables(model))


def cache_bytes(model: PreTrainedModel, tokens: int) -> float:
    """Return the bytes of one sequence's keys, values and recurrent state, in a model that has its fast paths."""
    paged = not attention_obstacle(model)
    config = model.config.get_text_config()
    total: float = SlotLayout(recurrent_ops(model)).nbytes if paged else 0
    for module in model.get_decoder().modules():
        if hasattr(module, "conv1d") and not paged:
            total += _state_bytes(module, model.dtype.itemsize)
        elif _is_attention(module) and not any(map(_is_attention, module.children())):
            total += _cached_values(module, config, tokens, paged) * model.dtype.itemsize
            if paged and spec_of(config).sparse_attention == "compressed":
                total += tokens * _indexer_cache(config, model.dtype).nbytes / BLOCK_SIZE
    return total


def _indexer_cache(config: PreTrainedConfig, dtype: torch.dtype) -> IndexCacheSpec:
    rotary_dim = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    return IndexCacheSpec(0, config.indexer_head_dim, rotary_dim, config.indexer_compress_ratio, dtype)


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def _width(attention: nn.Module, projection: str) -> int:
    """Return a linear layer's outputs, or 0 if the attention has none of that name."""
    return getattr(getattr(attention, projection, None), "out_features", 0)


def _cached_values(attention: HFModule, config: PreTrainedConfig, tokens: int, paged: bool) -> float:
    """Return the values that an attention layer caches, in our paged KV cache or else in transformers'."""
    # Sparse attention's indexers and compressors cache one key for each token, or for each run of tokens.
    extra = sum(
        tokens * getattr(child, "head_dim", 0) / getattr(child, "compress_rate", 1)
        for child in attention.modules()
        if type(child).__name__.endswith(("Indexer", "Compressor"))
    )
    if hasattr(attention, "kv_b_proj"):
        if paged and "expand_kv" not in vars(attention):
            return tokens * attention.num_heads * (attention.qk_head_dim + attention.v_head_dim)
        return tokens * (attention.kv_lora_rank + attention.qk_rope_head_dim) + extra
    if not paged:
        tokens = min(tokens, getattr(attention, "sliding_window", None) or tokens)
    if getattr(attention, "is_kv_shared_layer", False):
        return 0
    # A layer whose values are its keys before the norm and RoPE has no v_proj, and still caches both.
    keys = _width(attention, "k_proj")
    width = _width(attention, "kv_proj") or keys + (_width(attention, "v_proj") or keys)
    if not width:
        heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    return tokens * width + extra


def _state_bytes(mixer: HFModule, itemsize: int) -> int:
    """Return a layer's bytes in transformers' cache: its convolution's window, and a matrix for each head in fp32."""
    window = mixer.conv1d.weight.numel() if isinstance(mixer.conv1d, nn.Conv1d) else 0
    if hasattr(mixer, "head_k_dim"):
        matrices = mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
    else:
        matrices = getattr(mixer, "intermediate_size", 0) * getattr(mixer, "ssm_state_size", 0)
    return window * itemsize + matrices * FP32_BYTES
