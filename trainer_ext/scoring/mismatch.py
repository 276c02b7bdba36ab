"""Measure how far the policy that sampled is from the one that is trained."""

from torch import Tensor


def token_kl(logprob_gaps: Tensor) -> Tensor:
    """Return the k3 estimate of the KL, from the trainer's log-prob of each sampled token less the sampler's."""
    return logprob_gaps.expm1() - logprob_gaps
