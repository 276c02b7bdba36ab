"""Gumbel-max sampling and logsumexp."""

import pytest
import torch
from support.kernel_cases import DEVICE

from trainer_ext.kernels import sampling_ref

pytest.importorskip("triton")
from trainer_ext.kernels import sampling


def test_the_kernel_samples_what_the_reference_does():
    logits = torch.randn(40, 5000, device=DEVICE)
    logits[:, :2100] = -torch.inf  # More than one block.
    seeds = torch.randint(2**63 - 1, (40,), device=DEVICE)
    positions = torch.arange(40, device=DEVICE).int()
    tokens = sampling.gumbel_max_sample(logits, seeds, positions)
    assert torch.equal(tokens, sampling_ref.gumbel_max_sample(logits, seeds, positions))
    assert len(tokens.unique()) > 30


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(varied):
    count = 40000
    probs = torch.tensor([0.5, 0.3, 0.15, 0.045, 0.005, 0.0])
    fixed = torch.full((count,), 12345)
    seeds = torch.randint(2**63 - 1, (count,)) if varied == "seed" else fixed
    positions = torch.arange(count) if varied == "position" else fixed
    tokens = sampling_ref.gumbel_max_sample(probs.log().expand(count, -1), seeds, positions)
    frequencies = tokens.bincount(minlength=6) / count
    assert ((frequencies - probs).abs() <= 4 * (probs / count).sqrt()).all()


def test_logsumexp():
    logits = 30 * torch.randn(3, 9000, device=DEVICE)
    logits[0, :5000] = -torch.inf
    logits[1] = logits[1] / 30 - 500
    torch.testing.assert_close(sampling.logsumexp(logits), logits.logsumexp(1))
