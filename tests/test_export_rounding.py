"""Stochastic rounding of merged weights."""

import pytest
import torch

from trainer_ext.export.rounding import round_stochastically, seeded_generator


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_picks_a_neighbor_without_bias(dtype):
    exact = torch.tensor([0.0, 1.0, 1.0001, -1.0001, 0.99995, -1.99999, 3e-8, -2e-8, 1234.567])
    draws = round_stochastically(exact.repeat(40_000, 1), dtype, seeded_generator("test"))
    low, high = draws.amin(0), draws.amax(0)
    assert ((low <= exact) & (exact <= high)).all() and torch.equal(torch.nextafter(low, high), high)
    assert ((draws.double().mean(0) - exact).abs() <= 0.01 * (high - low).double()).all()
