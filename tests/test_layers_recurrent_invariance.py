"""Under `batch_invariant`, a recurrent op gives a token the same bits in the update, in prefill and in decode."""

from types import SimpleNamespace

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, relative_error
from torch import nn

from trainer_ext.kernels.recurrent.segments import Segments
from trainer_ext.kernels.recurrent.slots_ref import NO_SLOT
from trainer_ext.layers.recurrent.gated_delta_net import GatedDeltaRuleOp
from trainer_ext.layers.recurrent.mamba2 import Mamba2Op
from trainer_ext.layers.recurrent.slots import SlotLayout
from trainer_ext.layers.recurrent.varlen import VarlenRecurrence
from trainer_ext.platforms import recurrent_ops, scan_ops
from trainer_ext.rollout.state_slots import DecodeRecurrence, PrefillRecurrence, SlotPool

pytest.importorskip("triton")

# The interpreter is slow and lacks bf16. A GPU takes the heads of Qwen3.5-35B-A3B and of Nemotron-3-Nano.
IS_REAL = DEVICE.type != "cpu"
DTYPE = torch.bfloat16 if IS_REAL else torch.float32
PROMPT, LENGTH = (500, 800) if IS_REAL else (5, 8)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE).to(DTYPE)


def mixer(heads, channels, **sizes):
    conv = nn.Conv1d(channels, channels, 4, groups=channels).to(DEVICE, DTYPE).requires_grad_(False)
    return SimpleNamespace(conv1d=conv, A_log=randn(heads) - 2, dt_bias=randn(heads), D=randn(heads), **sizes)


def delta_rule():
    """Return the op, and the widths of its inputs."""
    heads, groups, dim = (32, 16, 128) if IS_REAL else (2, 1, 16)
    channels = (2 * groups + heads) * dim
    sizes = {"num_v_heads": heads, "num_k_heads": groups, "head_k_dim": dim, "head_v_dim": dim}
    op = GatedDeltaRuleOp(mixer(heads, channels, key_dim=groups * dim, value_dim=heads * dim, **sizes))
    return op, [channels, heads, heads]


def mamba2():
    heads, groups, dim, state = (64, 8, 64, 128) if IS_REAL else (2, 1, 16, 16)
    channels = heads * dim + 2 * groups * state
    sizes = {"num_heads": heads, "n_groups": groups, "head_dim": dim, "ssm_state_size": state}
    op = Mamba2Op(mixer(heads, channels, intermediate_size=heads * dim, time_step_limit=(0.01, 2.0), **sizes))
    return op, [channels, heads]


@pytest.fixture(autouse=True)
def on_the_kernels(monkeypatch):
    with_triton = SimpleNamespace(uses_triton=lambda _: True, kernel_device_info=lambda _: DEVICE_INFO)
    monkeypatch.setattr(recurrent_ops, "ops", with_triton)
    monkeypatch.setattr(scan_ops, "ops", with_triton)


def trained(op, widths, x):
    """Another sequence and another completion of the prompt lie before this completion."""
    packed = torch.cat([x[:2], x[:PROMPT], x[:1], x[PROMPT:]])
    segments = Segments.build([2, PROMPT, 1, LENGTH - PROMPT], [None, None, 1, 1], DEVICE)
    out = VarlenRecurrence(segments)(op, *packed.split(widths, 1))
    return torch.cat([out[2 : 2 + PROMPT], out[3 + PROMPT :]])


def rolled_out(op, widths, x):
    """Prefill the prompt in two chunks, and decode the rest, in turn alone and beside a row without a slot."""
    pool = SlotPool(SlotLayout([op]))
    slot = pool.add(torch.full((pool.layout.nbytes,), 255, dtype=torch.uint8, device=DEVICE))
    outputs = []
    for source, chunk in zip((NO_SLOT, slot), x[:PROMPT].tensor_split([3]), strict=True):
        outputs.append(
            PrefillRecurrence.build(pool, [len(chunk)], [source], [slot], DEVICE)(op, *chunk.split(widths, 1))
        )
    for position in range(PROMPT, LENGTH):
        slots = torch.tensor([NO_SLOT] * (position % 2) + [slot], device=DEVICE)
        out = DecodeRecurrence(pool, slots)(op, *x[position].repeat(len(slots), 1).split(widths, 1))
        assert out.isfinite().all()
        outputs.append(out[-1:])
    return torch.cat(outputs)


@pytest.mark.parametrize("make", [delta_rule, mamba2])
def test_only_the_mode_makes_the_rollout_equal_the_update(make):
    op, widths = make()
    x = randn(LENGTH, sum(widths)).requires_grad_()
    grad_output = torch.randn_like(op.empty_output(x))
    results = []
    for op.batch_invariant in (False, True):
        out = trained(op, widths, x)
        assert torch.equal(out, rolled_out(op, widths, x.detach())) == op.batch_invariant
        results.append((out, *torch.autograd.grad(out, x, grad_output)))
    (chunked_out, chunked_grad), (out, grad) = results
    assert relative_error(out, chunked_out) < (1e-2 if IS_REAL else 1e-5)
    assert torch.equal(grad, chunked_grad)
