"""Each op gives a row the same bits alone as inside batches of other sizes. Attention has tests of its own."""

import pytest
import torch
from support.invariance import hopper  # noqa: F401
from support.kernel_cases import DEVICE, MoECase, random_projection

from trainer_ext.kernels.logprobs_ref import LogitTransform
from trainer_ext.kernels.operands import Activation, RoutingRule
from trainer_ext.kernels.rms_norm_ref import BlockOutput, Norm
from trainer_ext.kernels.rope_ref import Rotary
from trainer_ext.layers.linear import Linear
from trainer_ext.layers.lm_head import LMHead
from trainer_ext.platforms import norm_ops, ops, router_ops
from trainer_ext.rollout import sampler
from trainer_ext.rollout.sequence import SamplingParams

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

ROWS = 2600
SIZES = (1, 7, 64, 130, 500, 1100)  # On both sides of each row limit by which a kernel or a tile is chosen.
FORMATS = [("plain", False), ("fp8", False), ("fp8", True), ("nvfp4", False), ("mxfp4", False)]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def differing_sizes(op, *inputs, whole=None):
    """Return the batch sizes at which `op` without gradients gives other bits than `whole` on all rows with them."""
    expected = (whole or op)(inputs[0].detach().requires_grad_(), *inputs[1:])
    sizes = []
    with torch.no_grad():
        for size in SIZES:
            # Small batches are tried in several places, since rounding to bf16 hides most differences.
            batches = [slice(start, start + size) for start in range(3, max(4, 200 - size), size)]
            if not all(torch.equal(op(*(each[rows] for each in inputs)), expected[rows]) for rows in batches):
                sizes.append(size)
    return sizes


def dense_sizes(format, w8a8, batch_invariant, bias=False):
    projection = random_projection(1, 2048, 4096, 16, torch.bfloat16, format, bias=bias)
    return differing_sizes(lambda x: ops.linear(x, projection, w8a8, batch_invariant), randn(ROWS, 4096))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("format", "w8a8"), FORMATS)
def test_a_dense_layer_with_lora(format, w8a8, bias):
    assert dense_sizes(format, w8a8, True, bias) == []


def test_a_dense_layer_needs_the_mode():
    assert dense_sizes("plain", False, False)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("format", "w8a8"), FORMATS)
def test_experts_with_lora(format, w8a8, bias):
    case = MoECase.random(ROWS, 32, 8, 2048, 768, (16, 16), torch.bfloat16, format, bias=bias)

    def experts(x, ids, weights):
        return ops.fused_moe(x, ids, weights, case.up, case.down, case.activation, w8a8, batch_invariant=True)

    assert differing_sizes(experts, case.x, case.topk_ids, case.topk_weights) == []


def test_an_mlps_activation():
    activation = Activation("gelu_tanh")
    assert differing_sizes(lambda *x: ops.act_and_mul(*x, activation), randn(ROWS, 2112), randn(ROWS, 2112)) == []


@pytest.mark.parametrize("width", [2048, 2816, 2880, 4096])
def test_a_norm_alone_and_fused_with_the_residual_add(width):
    norm = Norm(randn(width), 1e-6)
    inputs = randn(ROWS, width), randn(ROWS, width)

    def unfused(residual, x):
        return norm_ops.rms_norm(residual + x * 0.22, norm)

    def fused(residual, x):
        return norm_ops.fused_add_rms_norm(residual, BlockOutput(x, multiplier=0.22), norm)[1]

    assert differing_sizes(unfused, *inputs) == []
    assert differing_sizes(fused, *inputs, whole=unfused) == []


def test_qk_norm_and_rope():
    norms = [Norm(randn(128), 1e-6), Norm(randn(128), 1e-6)]

    def rope(query, key, angles):
        return torch.cat(norm_ops.rope([query, key], Rotary(angles.cos(), angles.sin()), norms), 1)

    assert differing_sizes(rope, randn(ROWS, 32, 128), randn(ROWS, 4, 128), randn(ROWS, 64)) == []


def router_sizes(num_experts, width, batch_invariant):
    weight = randn(num_experts, width)
    bias = randn(num_experts) if num_experts == 32 else None
    return differing_sizes(lambda x: router_ops.logits(x, weight, bias, batch_invariant), randn(ROWS, width))


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_routers_logits(batch_invariant):
    """The routers of Qwen3, Mixtral, gpt-oss, Gemma 4 and MiniMax-M2. cuBLAS keeps one order for some of them."""
    shapes = (128, 2048), (8, 4096), (32, 2880), (128, 2816), (256, 3072)
    assert any(router_sizes(*shape, batch_invariant) for shape in shapes) != batch_invariant


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_the_logits_of_an_fp32_router(batch_invariant):
    weight = randn(128, 2048, dtype=torch.float32)
    sizes = differing_sizes(lambda x: router_ops.fp32_logits(x, weight, batch_invariant), randn(ROWS, 2048))
    assert bool(sizes) != batch_invariant


@pytest.mark.parametrize(
    "rule", [RoutingRule(8), RoutingRule(4), RoutingRule(6, "sigmoid"), RoutingRule(8, renormalize=False)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_routing_weights_are_the_same_when_the_choice_is_replayed(rule, dtype):
    logits = randn(ROWS, 128)
    ids = router_ops.route(logits, rule, torch.float32, None).ids.to(dtype)

    def weights(logits, forced_ids=None):
        return router_ops.route(logits, rule, torch.float32, forced_ids).weights

    assert differing_sizes(weights, logits) == []
    assert differing_sizes(weights, logits, ids, whole=lambda logits, _: weights(logits)) == []


@pytest.mark.parametrize("batch_invariant", [True, False])
@pytest.mark.parametrize(("vocab_size", "softcap"), [(32000, None), (49155, 30.0)])
def test_sampled_log_probs_are_those_of_the_updates_head(vocab_size, softcap, batch_invariant):
    layer = Linear(2048, vocab_size, bias=False, device=DEVICE, dtype=torch.bfloat16).requires_grad_(False)
    params = SamplingParams(temperature=0.7, top_p=0.9)
    head = LMHead.of(layer, LogitTransform(softcap=softcap), None, batch_invariant)
    scorer = LMHead.of(layer, LogitTransform(softcap=softcap, temperature=0.7), None, batch_invariant)

    def sample(hidden, seeds):
        draw = params, seeds.clone(), torch.zeros_like(seeds), None
        with torch.no_grad():
            if batch_invariant:
                return sampler.sample_batch_invariant(head, hidden, *draw)
            return sampler.sample(head.logits(hidden), *draw)

    def score(hidden, seeds):
        return scorer.score(hidden, sample(hidden, seeds)[0]).logprobs

    inputs = 4 * randn(1200, 2048), torch.arange(1200, device=DEVICE)
    assert bool(differing_sizes(lambda *rows: sample(*rows)[1], *inputs, whole=score)) != batch_invariant
    expected = scorer.transform(inputs[0][:9].double() @ layer.weight.double().T)
    torch.testing.assert_close(scorer.logits(inputs[0][:9]).double(), expected, atol=1e-3, rtol=0)
