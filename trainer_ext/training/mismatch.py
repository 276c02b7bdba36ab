"""How far the rollout's policy is from the trained one."""

from typing import Any

from torch import Tensor

from ..messages import say_once

KL_WARNING = 0.01


def token_kl(gaps: Tensor) -> Tensor:
    """The k3 estimate, from the trainer's log-prob of each sampled token less the sampler's."""
    return gaps.expm1() - gaps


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
    if kl > KL_WARNING:
        say_once(
            f"mismatch/kl has passed {KL_WARNING}: the sampled policy is not quite the trained one, which can make RL"
            " collapse. Keep routing_replay and vllm_importance_sampling_correction on, use kv_cache_dtype=auto and"
            " fp8_activations=false, and turn dropout off."
        )
