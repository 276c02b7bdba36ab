"""`use_vllm`: what it refuses, and the server or the colocated engine that a trainer's arguments ask for."""

import importlib.util
import sys
from dataclasses import replace
from typing import Any

from peft import LoraConfig

from ..errors import InputError
from ..export.adapted import lora_layers
from ..layers.experts import experts_modules
from ..layers.quantized_tensor import format_of
from ..loading.source import HUB_OPTIONS, read_source
from ..log import log_once
from ..platforms.device import launcher_variables
from ..platforms.env import apply_safe_defaults
from ..rollout.sequence import SamplingParams
from ..rollout.vllm.colocate import VLLMColocatedEngine
from ..rollout.vllm.server import VLLMServerClient

MAX_BATCHED_TOKENS = 4096  # As in TRL. With its own default, vLLM's profiler finds no memory for the KV cache.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM can be started with.


def check_for_vllm(given: dict[str, Any], how: SamplingParams) -> None:
    """`given` are a trainer's arguments."""
    args, held = given["args"], getattr(given["model"], "peft_config", {})
    if args.vllm_mode not in ("server", "colocate"):
        raise InputError(f"`vllm_mode` must be server or colocate, not {args.vllm_mode!r}.")
    if not isinstance(given["peft_config"] or held.get("default"), LoraConfig):
        raise InputError("`use_vllm` sends vLLM a LoRA adapter. Set `peft_config` or `use_peft`.")
    clashes = {
        "rollout_func": given["rollout_func"],
        "expert_parallel_size": getattr(args, "expert_parallel_size", 1) > 1,
        "kv_cache_dtype": getattr(args, "kv_cache_dtype", "auto") != "auto",
    }
    if name := next((name for name, present in clashes.items() if present), None):
        raise InputError(f"`use_vllm` does not work with `{name}`.")
    if how.temperature != 1 and (how.greedy or replace(how, temperature=1.0, stop_token_ids=()) != SamplingParams()):
        raise InputError(
            "With `use_vllm`, a temperature other than 1 needs plain sampling, with no top_k, top_p, min_p, penalty or"
            " suppressed token: vLLM's log-probs include all of these or none."
        )
    if args.vllm_mode == "colocate":
        _check_colocated(args, given["model"])


def _check_colocated(args: Any, model: Any) -> None:
    if args.vllm_tensor_parallel_size != 1:
        raise InputError("A colocated vLLM has one GPU. For `vllm_tensor_parallel_size`, use vllm_mode=server.")
    if not (sys.modules.get("vllm") or importlib.util.find_spec("vllm")):
        raise InputError(
            "`use_vllm` with vllm_mode=colocate needs vLLM: pip install 'trainer-ext[vllm]'. Or leave `use_vllm` out,"
            " and rollouts run on the trainer's own weights."
        )
    if not getattr(model, "name_or_path", True):
        raise InputError("A colocated vLLM reads the model's checkpoint, and this model came from none. Save it first.")


def connect(args: Any) -> VLLMServerClient:
    """It waits until the server is up."""
    url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
    server = VLLMServerClient(url, args.vllm_server_timeout)
    server.wait()
    return server


def colocate(args: Any, model: Any, how: SamplingParams) -> VLLMColocatedEngine:
    """An engine on this process's device, for the checkpoint that `model` came from."""
    base, loading = model.get_base_model(), args.model_init_kwargs or {}
    trusted = loading.get("trust_remote_code", args.trust_remote_code)
    hub = {key: loading[key] for key in HUB_OPTIONS if loading.get(key) is not None}
    stored = read_source(base.name_or_path, trust_remote_code=trusted, **hub).format("auto")
    if stored != format_of(base):
        log_once(
            f"vLLM holds the checkpoint's {stored} weights and the trainer {format_of(base)} ones, which raises"
            " mismatch/kl. A checkpoint that is stored in the trainer's format avoids that."
        )
    rank = max(layer.r.get("default", 0) for _, layer in lora_layers(base))
    if rank > LORA_RANKS[-1]:
        raise InputError(f"vLLM takes LoRA ranks up to {LORA_RANKS[-1]}, and this adapter has {rank}.")
    apply_safe_defaults(stored)
    max_num_seqs = args.per_device_train_batch_size * args.steps_per_generation
    # vLLM crashes in its warm-up if this is more than all the sequences can hold.
    max_num_batched_tokens = min(MAX_BATCHED_TOKENS, max_num_seqs * (args.vllm_max_model_length or MAX_BATCHED_TOKENS))
    with launcher_variables():
        return VLLMColocatedEngine(
            model=base.name_or_path,
            revision=hub.get("revision"),
            hf_token=hub.get("token"),
            trust_remote_code=trusted,
            download_dir=hub.get("cache_dir"),
            dtype=str(base.dtype).removeprefix("torch."),
            model_impl=args.vllm_model_impl,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max(max_num_batched_tokens, max_num_seqs),
            max_lora_rank=next(each for each in LORA_RANKS if each >= rank),
            max_model_len=args.vllm_max_model_length,
            gpu_memory_utilization=args.vllm_gpu_memory_utilization,
            enable_sleep_mode=args.vllm_enable_sleep_mode,
            logprobs_mode="raw_logprobs" if how.temperature == 1 else "processed_logprobs",
            seed=args.seed,
            enable_return_routed_experts=getattr(args, "routing_replay", True) and any(experts_modules(base)),
        )
