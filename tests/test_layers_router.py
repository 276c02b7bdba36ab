"""Each family's fused router against its stock one."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from support.kernel_cases import HALF, recorded_launches, relative_error
from support.tiny import DEVICE, FAMILIES, tiny

from trainer_ext.layers.experts import experts_modules, moe_block
from trainer_ext.layers.forward_batch import UNFORCED, ForwardBatch, set_forward_batch
from trainer_ext.layers.routing_replay import hook_routers
from trainer_ext.models.fast_paths import FUSED_ROUTER
from trainer_ext.models.patch import apply_fast_paths
from trainer_ext.models.specs import SPECS
from trainer_ext.platforms import ops, router_ops

pytest.importorskip("triton")

TOKENS = 5
ROUTED = [family for family in FAMILIES if SPECS[family].router]
ONE_OF_EACH_KIND = list({SPECS[family].router: family for family in ROUTED}.values())


def run_router(model, x, forced):
    """Call the first router as its block does. Return its outputs, each token's by expert, and their gradients."""
    block = moe_block(model, next(experts_modules(model))[0])
    router = block.router if hasattr(block, "router") else block.gate
    biases = [getattr(block, name) for name in ("expert_bias", "e_score_correction_bias") if hasattr(block, name)]
    with set_forward_batch(ForwardBatch(forced_routes=forced), model.config) as batch:
        logits, weights, ids = router(x, *biases)
    ids, order = ids.sort()
    weights = weights.gather(1, order)
    loss = (weights * (ids + 1.0).cos()).sum() + logits[:, 0].sum() / 10
    grads = torch.autograd.grad(loss, [x, *(weight for weight in router.parameters() if weight.requires_grad)])
    return [logits, weights, *grads], [ids, batch.routes.preferred[0].sort().values]


def check_fused_router(model, monkeypatch, tolerance=1e-5):
    """Return the kernels that the fused router launched."""
    stock = copy.deepcopy(model)
    hook_routers(stock)
    assert apply_fast_paths(model)[FUSED_ROUTER] is None
    x = torch.randn(TOKENS, model.config.hidden_size, dtype=model.dtype, device=DEVICE, requires_grad=True)
    forced = run_router(stock, x, None)[1][0].roll(1, 0)[:, None].short()
    # In 16 bits stock rounds its scores, and so may choose otherwise where two are close.
    compares_choice = model.dtype == torch.float32
    if compares_choice:
        forced[2] = UNFORCED
    all_routes = [None, forced] if compares_choice else [forced]
    expected = [run_router(stock, x, routes) for routes in all_routes]
    monkeypatch.setattr(ops, "uses_triton", lambda _: True)  # On a CPU, through the interpreter.
    with recorded_launches() as launches:
        found = [run_router(model, x, routes) for routes in all_routes]
    for (values, ids), (expected_values, expected_ids) in zip(found, expected, strict=True):
        if compares_choice:
            torch.testing.assert_close(ids, expected_ids)
        assert [each.dtype for each in values] == [each.dtype for each in expected_values]
        assert max(map(relative_error, values, expected_values)) < tolerance
    assert launches.count("_route_kernel") == 2 * len(all_routes)
    return set(launches)


@pytest.mark.slow
@pytest.mark.parametrize("family", ROUTED)
def test_the_fused_router_gives_stocks_outputs_types_and_gradient(family, monkeypatch):
    check_fused_router(tiny(family).requires_grad_(False), monkeypatch)


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_each_kind_in_16_bits(family, monkeypatch):
    monkeypatch.setattr(router_ops, "MAX_TOKENS_FOR_TORCH_FP32", 0)
    model = tiny(family, HALF).requires_grad_(False)
    kernels = check_fused_router(model, monkeypatch, tolerance=10 * torch.finfo(HALF).eps)
    assert ("_logits_kernel" in kernels) == (SPECS[family].router == "grouped_sigmoid")


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_a_trained_router_gets_stocks_gradients(family, monkeypatch):
    check_fused_router(tiny(family), monkeypatch)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma4_text", {"target_modules": ["router.proj"], "lora_bias": True}),
        ("glm4_moe_lite", {"target_modules": [], "target_parameters": ["gate.weight"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["router.weight"]}),
    ],
)
def test_an_adapted_router_gets_stocks_gradients(family, targets, monkeypatch):
    model = inject_adapter_in_model(LoraConfig(r=2, init_lora_weights=False, **targets), tiny(family))
    check_fused_router(model, monkeypatch)
