"""Launches repeated from a plan give what the op itself gives, on any operands of the same kind."""

import gc
import weakref
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from kernel_cases import DEVICE, HALF, Layer, launcher, projection
from torch.utils.checkpoint import checkpoint

from trainer_ext.kernels.operands import Weight
from trainer_ext.kernels.tiles import Shape

pytest.importorskip("triton")
from trainer_ext.kernels import experts_triton

SMALL = {"tokens": 7, "experts": 3, "hidden": 32, "width": 16}
# On Hopper these take the streaming matmul, whose weights come through descriptors.
STREAMED = {"tokens": 2500, "experts": 4, "hidden": 256, "width": 128, "ranks": (16, 16), "dtype": torch.bfloat16}


@pytest.fixture
def projections():
    """Counts the projections for which Python chose the launches."""
    with patch.object(experts_triton, "matmul", wraps=experts_triton.matmul) as spy:
        yield spy


def learned(**sizes):
    run = Layer.random(**sizes).launcher()
    for _ in range(2):
        (layer := Layer.random(**sizes)).results(layer.triton(run))
    return run


@pytest.mark.parametrize(
    ("sizes", "rounded"),
    [
        ({**SMALL, "bias": True}, False),
        ({**SMALL, "ranks": (0, 40), "format": "nvfp4", "dtype": HALF}, False),
        pytest.param(STREAMED, False, marks=pytest.mark.gpu),
        pytest.param({**STREAMED, "format": "fp8"}, False, marks=pytest.mark.gpu),
        pytest.param({**STREAMED, "format": "fp8"}, True, marks=pytest.mark.gpu),
    ],
)
def test_other_layers_follow_the_plan_and_get_the_same_bits(sizes, rounded, projections):
    run = Layer.random(**sizes).launcher(fp8_activations=rounded)
    for expected in (4, 4, 0):
        layer = Layer.random(**sizes)
        layer.ids[::3, 0] = sizes["experts"]
        projections.reset_mock()
        results = layer.results(layer.triton(run))
        assert projections.call_count == expected
        torch.testing.assert_close(results, layer.results(layer.triton(fp8_activations=rounded)), atol=0, rtol=0)


@pytest.mark.parametrize("rows", [5, 150])
def test_dense_projections_follow_a_plan(rows, projections):
    shape = Shape(0, 128, 256, "fp8")
    run = launcher(shape, HALF)
    for expected in (2, 2, 0):
        side, results = projection(1, 128, 256, 8, HALF, "fp8", bias=True), []
        x = torch.randn(rows, 256, device=DEVICE).to(HALF).requires_grad_()
        for each in (launcher(shape, HALF), run):
            projections.reset_mock()
            y = experts_triton.dense(x, side, each)
            results.append([y, *torch.autograd.grad(y, [x, *side.lora[:2]], y.detach().cos())])
        assert projections.call_count == expected
        torch.testing.assert_close(*results, atol=0, rtol=0)


def test_operands_of_another_kind_do_not_follow_it():
    run, layer = learned(**SMALL), Layer.random(**SMALL)
    data, lora = layer.up.weight.data, layer.up.lora
    unaligned = torch.cat([data.new_zeros(1), data.flatten()])[1:].view_as(data)
    for other in (
        Layer.random(**SMALL | {"tokens": 8}),
        replace(layer, up=layer.up._replace(lora=lora._replace(scale=2.0))),
        replace(layer, up=layer.up._replace(weight=Weight(data.mT.contiguous().mT))),
        replace(layer, up=layer.up._replace(weight=Weight(unaligned))),
    ):
        other.check(other.triton(run))


def test_no_plan_is_made_from_operands_that_share_memory():
    run = Layer.random(**SMALL).launcher()
    for _ in range(2):
        (layer := Layer.random(**SMALL)).triton(run).backward(layer.x.detach())
    layer.check(layer.triton(run))


def test_a_recomputation_that_stops_early_leaves_no_half_plan():
    run = Layer.random(**SMALL).launcher()
    for _ in range(2):
        layer = Layer.random(**SMALL)
        layer.check(checkpoint(layer.triton, run, use_reentrant=False))


def test_a_plan_keeps_no_tensor_alive():
    run, watched = Layer.random(**SMALL).launcher(), []
    for _ in range(3):
        layer = Layer.random(**SMALL)
        tensors = [layer.x, layer.up.weight.data, *layer.results(layer.triton(run)).values()]
        watched += [weakref.ref(each.untyped_storage()) for each in tensors]
    del layer, tensors
    gc.collect()
    assert not any(each() is not None for each in watched)


@pytest.mark.gpu
def test_a_plan_frees_its_work_space_as_early_as_the_op_does():
    layer, peaks = Layer.random(**STREAMED), []
    run = layer.launcher()
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer.results(layer.triton(run))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert max(peaks[1:]) <= peaks[0]
