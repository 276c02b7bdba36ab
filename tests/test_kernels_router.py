"""The routers' kernels, against torch."""

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, HALF, relative_error

from trainer_ext.kernels.operands import RoutingRule

pytest.importorskip("triton")
from trainer_ext.kernels import logits as logits_kernel
from trainer_ext.kernels.moe.router import route, topk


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


RULES = {
    "softmax": RoutingRule(6, renormalize=False),
    "renormalized": RoutingRule(6),
    "scaled": RoutingRule(6, logit_scale=0.5, return_probs=True),
    "sigmoid": RoutingRule(6, "sigmoid", renormalize=False, weight_scale=2.5),
    "grouped": RoutingRule(6, "sigmoid", eps=0.1, weight_scale=2.5, num_groups=5, top_groups=2),
}


def own_choice(scores, rule):
    by_group = scores.unflatten(1, (rule.num_groups, -1))
    worse = by_group.topk(2).values.sum(2).argsort(descending=True)[:, rule.top_groups :]
    return (
        by_group.scatter(1, worse[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1).topk(6).indices
    )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("replayed", [False, True])
def test_routing_with_gradients(name, replayed):
    rule = RULES[name]
    logits = torch.randn(7, 60, device=DEVICE, requires_grad=True)
    choice_bias = torch.randn(60, device=DEVICE) - 1 if rule.scoring == "sigmoid" else None
    expert_scale = torch.rand(60, device=DEVICE) if name == "scaled" else None
    scores = logits.sigmoid() if rule.scoring == "sigmoid" else (logits * rule.logit_scale).softmax(1)
    own_ids = own_choice(scores if choice_bias is None else scores + choice_bias, rule)
    expected_ids = own_ids
    forced_ids = None
    if replayed:
        forced_ids = torch.rand(7, 3, 60, device=DEVICE).topk(6).indices.short()[:, 1]  # One layer of three.
        forced_ids[2] = -1
        expected_ids = torch.where(forced_ids < 0, own_ids, forced_ids)
    expected = scores.gather(1, expected_ids)
    if rule.renormalize:
        expected = expected / (expected.sum(1, keepdim=True) + rule.eps)
    expected = expected * (rule.weight_scale if expert_scale is None else expert_scale[expected_ids])

    output = route(logits, rule, torch.float32, forced_ids, choice_bias, expert_scale, DEVICE_INFO)
    assert torch.equal(output.ids, expected_ids)
    assert torch.equal(output.preferred_ids, own_ids)
    for pair in [(output.weights, expected), (output.probs, scores)][: 2 if rule.return_probs else 1]:
        grad_output = torch.randn_like(pair[0])
        results = [(y, *torch.autograd.grad(y, logits, grad_output, retain_graph=True)) for y in pair]
        assert max(map(relative_error, *results)) < 1e-5


def test_forced_experts_far_below_the_best_share_the_whole_weight():
    logits = torch.tensor([[300.0, 1.0, 2.0, 0.0]], device=DEVICE)
    forced_ids = torch.tensor([[1, 2]], device=DEVICE)
    output = route(logits, RoutingRule(2), torch.float32, forced_ids, None, None, DEVICE_INFO)
    torch.testing.assert_close(output.weights, logits[:, 1:3].softmax(1))


@pytest.mark.parametrize(("tokens", "weight_dtype"), [(19, torch.float32), (19, HALF), (530, torch.float32)])
def test_logits_have_the_precision_of_fp32(tokens, weight_dtype):
    x = torch.randn(tokens, 336, device=DEVICE).to(HALF).requires_grad_()
    weight = torch.randn(20, 336, device=DEVICE).to(weight_dtype)
    bias = torch.randn(20, device=DEVICE).to(weight_dtype)
    logits = logits_kernel.logits(x, weight, bias, torch.float32, DEVICE_INFO)
    expected = x.double() @ weight.double().T + bias
    assert relative_error(logits, expected) < 3e-6
    grad_output = torch.randn_like(logits)
    assert relative_error(*(torch.autograd.grad(y, x, grad_output.to(y))[0] for y in (logits, expected))) < 1e-2
