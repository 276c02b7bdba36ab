"""Refuse, by name and before any weight loads, what a trainer cannot honour."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset

from ..backends.capabilities import require_fp8_hardware
from ..backends.device import deepspeed_launch, detect
from ..messages import InputError, logger

OUR_ENGINE = "rollouts run on this library's own engine"
TO_DIVIDE = "a model is spread over GPUs by `expert_parallel_size` or FSDP2"
NOT_HONOURED = {
    "use_transformers_continuous_batching": f"{OUR_ENGINE}, which already batches continuously",
    "cache_implementation": f"{OUR_ENGINE}, whose cache is set by `kv_cache_dtype`",
    "vllm_structured_outputs_regex": "the update cannot follow a constraint on sampling",
    "torch_compile": "the expert op is not traced by torch.compile",
    "use_liger_kernel": "Liger would replace the layers that hold our kernels",
    **dict.fromkeys(("deepspeed", "parallelism_config"), TO_DIVIDE),
}
GRPO_CHOICES = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "kv_cache_dtype": ("auto", "fp8"),
}
SFT_CHOICES = {"loss_type": ("nll", "dft"), "kv_cache_dtype": ("auto",)}


def check_arguments(args: Any, choices: dict[str, tuple[str, ...]]) -> None:
    for name, reason in NOT_HONOURED.items():
        if getattr(args, name, None):
            raise InputError(f"`{name}` is not supported: {reason}. Leave it out.")
    if deepspeed_launch():
        raise InputError(f"A launch with DeepSpeed is not supported: {TO_DIVIDE}.")
    for name, allowed in choices.items():
        if getattr(args, name, allowed[0]) not in allowed:
            raise InputError(f"`{name}` must be one of {', '.join(allowed)}, not {getattr(args, name)!r}.")
    if getattr(args, "kv_cache_dtype", None) == "fp8":
        require_fp8_hardware(detect(args.device), "kv_cache_dtype=fp8", "kv_cache_dtype=auto")


def without_long_prompts(dataset: Any, what: str, context: int | None, tokenize: Callable[[Any], list[int]]) -> Any:
    """Leave out, and count, the rows whose prompt fills the model's context: one would stop the run midway."""
    if not (context and isinstance(dataset, Dataset) and "prompt" in dataset.column_names):
        return dataset
    # A token takes at least a byte, so only these can be too long. Half is left for the chat template.
    suspects = ((i, prompt) for i, prompt in enumerate(dataset["prompt"]) if 2 * len(str(prompt).encode()) >= context)
    long = {index for index, prompt in suspects if len(tokenize(prompt)) >= context}
    if not long:
        return dataset
    if len(long) == len(dataset):
        raise InputError(f"Every {what} prompt fills the model's context of {context} tokens.")
    message = "%d of %d %s prompts fill the model's context of %d tokens, and are left out. The first is row %d."
    logger.warning(message, len(long), len(dataset), what, context, min(long) + 1)
    return dataset.select([index for index in range(len(dataset)) if index not in long])


def check_columns(dataset: Any, what: str, *any_of: set[str]) -> None:
    """A data set that is known in full has rows, and one of the sets of columns."""
    for part in dataset.values() if isinstance(dataset, dict) else [dataset]:
        if not isinstance(part, Dataset):
            continue
        if not len(part):
            raise InputError(f"The {what} data set is empty.")
        if any_of and part.format["type"] != "custom" and not any(need <= set(part.column_names) for need in any_of):
            wanted = ", or ".join(" and ".join(f"`{name}`" for name in sorted(need)[::-1]) for need in any_of)
            raise InputError(f"The {what} data set needs the column {wanted}. It has: {', '.join(part.column_names)}.")
