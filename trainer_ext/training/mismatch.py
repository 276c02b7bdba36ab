"""How far the rollout's policy is from the trained one."""

from typing import Any

from torch import Tensor, nn

from ..messages import InputError, say_once

KL_WARNING = 0.01


def token_kl(gaps: Tensor) -> Tensor:
    """The k3 estimate, from the trainer's log-prob of each sampled token less the sampler's."""
    return gaps.expm1() - gaps


def usable_logprobs(logprobs: Any, completion_ids: list[list[int]]) -> list[list[float | None]] | None:
    """Return the rollout's log-probs, with None for each that is only a placeholder, or None if all are.

    A `rollout_func` must return the key, so one that has no log-probs gives zeros or empty lists. TRL makes no
    correction for a token whose log-prob is None.
    """
    if logprobs is None:
        return None
    rows = [[] if row is None else list(row) for row in logprobs]
    if not any(map(any, rows)):
        return None
    usable = []
    for index, (row, token_ids) in enumerate(zip(rows, completion_ids, strict=True)):
        if any(row) and len(row) != len(token_ids):
            raise InputError(f"Completion {index} has {len(token_ids)} tokens and {len(row)} log-probs.")
        usable.append(row if any(row) else [None] * len(token_ids))
    return usable


def has_dropout(module: nn.Module) -> bool:
    """Return whether a forward in training mode draws random numbers anywhere in `module`."""
    return any(vars(each).get(name) for each in module.modules() for name in ("p", "attention_dropout", "jitter_noise"))


def log_mismatch(trainer: Any, batch: dict[str, Any], logprobs: Tensor) -> None:
    """`logprobs` are the update's, with the weights that sampled `batch`."""
    if "sampling_per_token_logps" not in batch:
        return
    sampled = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
    gaps = (logprobs - batch["sampling_per_token_logps"]).masked_fill(~sampled, 0).nan_to_num().double()
    figures = gaps.new_tensor([0, 0, 0])
    figures[0], figures[1], figures[2] = token_kl(gaps).sum(), sampled.sum(), gaps.abs().max()
    total, tokens, largest = trainer.accelerator.gather(figures[None]).T.tolist()
    kl = sum(total) / max(1, sum(tokens))
    metrics = trainer._metrics["train" if trainer.model.training else "eval"]
    metrics["mismatch/kl"].append(kl)
    metrics["mismatch/max_logprob_gap"] = [max(largest + metrics["mismatch/max_logprob_gap"])]
    if trainer._served:
        trainer._served.require_same_policy(kl)
    if kl > KL_WARNING:
        say_once(
            f"mismatch/kl has passed {KL_WARNING}: the sampled policy is not quite the trained one, which can make RL"
            " collapse. Keep routing_replay and vllm_importance_sampling_correction on, use kv_cache_dtype=auto and"
            " fp8_activations=false, and turn dropout off."
        )
