"""The router's top-k and softmax, against torch's."""

import pytest
import torch
from support.kernel_cases import DEVICE, relative_error

pytest.importorskip("triton")
from trainer_ext.kernels.moe.router import topk, topk_softmax


def test_topk_takes_the_first_of_equal_scores():
    scores = torch.randn(9, 60, device=DEVICE).round(decimals=1) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    scores[0, 3:] = -torch.inf
    scores[1] = -scores[1].abs() - 1
    expected = scores.sort(descending=True, stable=True)
    torch.testing.assert_close(topk(scores, 6), (expected.values[:, :6], expected.indices[:, :6]))


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan], ids=["positive", "negative"])
def test_topk_of_nan_gives_distinct_ids(nan):
    _, ids = topk(torch.full((1, 60), nan, device=DEVICE), 6)
    assert ids.tolist() == [list(range(6))]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("replayed", [False, True])
def test_topk_softmax_with_gradients(renormalize, replayed):
    logits = torch.randn(7, 60, device=DEVICE, requires_grad=True)
    own_ids = logits.topk(6).indices
    expected_ids = own_ids
    forced_ids = None
    if replayed:
        forced_ids = torch.rand(7, 3, 60, device=DEVICE).topk(6).indices.short()[:, 1]  # One layer of three.
        forced_ids[2] = -1
        expected_ids = torch.where(forced_ids < 0, own_ids, forced_ids)
    expected = logits.softmax(1).gather(1, expected_ids)
    if renormalize:
        expected = expected / expected.sum(1, keepdim=True)

    weights, ids, preferred_ids = topk_softmax(logits, 6, renormalize, torch.float32, forced_ids)
    assert torch.equal(ids, expected_ids)
    assert torch.equal(preferred_ids, own_ids)
    grad_output = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, logits, grad_output)) for y in (weights, expected)]
    assert max(map(relative_error, *results)) < 1e-5
