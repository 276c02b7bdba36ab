"""The chunked LM head, on the Triton kernels and on their reference."""

from dataclasses import replace

import pytest
import torch
from support.tiny import DEVICE, even_share, logged, lora, prompts, settings, tiny, tokenizer

from trainer_ext import GRPOConfig, GRPOTrainer
from trainer_ext.kernels import logprobs_ref
from trainer_ext.kernels.logprobs_ref import LogitTransform
from trainer_ext.layers import lm_head
from trainer_ext.platforms import capabilities, ops
from trainer_ext.platforms.device import detect

logprobs = pytest.importorskip("trainer_ext.kernels.logprobs")


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("path", ["triton", "reference", "module"])
def test_scores_and_all_their_gradients(path, softcap, monkeypatch):
    monkeypatch.setattr(lm_head, "_chunk_size", lambda _: 5)
    monkeypatch.setattr(logprobs, "BLOCK", 16)
    monkeypatch.setattr(ops, "logprob_ops", lambda _: logprobs if path == "triton" else logprobs_ref)
    layer = torch.nn.Linear(16, 50, device=DEVICE)
    hidden = torch.randn(12, 16, device=DEVICE, requires_grad=True)
    logits = 2 * layer(hidden).double()
    full = ((softcap * (logits / softcap).tanh() if softcap else logits) / 0.7).log_softmax(1)
    targets = torch.cat([full.argmax(1)[:4], torch.randint(50, (8,), device=DEVICE)])
    wanted = full.gather(1, targets[:, None])[:, 0].float(), -(full.exp() * full).sum(1).float()
    head = lm_head.LMHead.of(layer, LogitTransform(2.0, softcap, 0.7))
    scores = (replace(head, weight=None) if path == "module" else head).score(hidden, targets)
    grads = list(torch.randn(2, 12, device=DEVICE))
    results = [(*out, *torch.autograd.grad(out, [hidden, *layer.parameters()], grads)) for out in (scores[:2], wanted)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert torch.equal(scores.is_top1, full.argmax(1) == targets)


def test_the_kernel_takes_large_logits_ties_and_no_rows():
    logits = 40 * torch.randn(4, 9000, device=DEVICE) - 500
    logits[:2] = 3.0
    targets = torch.tensor([0, 5000, 8999, int(logits[3].argmax())], device=DEVICE)
    actual, wanted = (each.token_stats(logits, targets, LogitTransform()) for each in (logprobs, logprobs_ref))
    torch.testing.assert_close(actual, wanted, atol=2e-4, rtol=1e-5)
    assert actual.is_top1.tolist() == [True, False, False, True]
    assert logprobs.token_stats(logits[:0], targets[:0], LogitTransform()).logprob.shape == (0,)


@pytest.mark.gpu
def test_grpo_on_bf16_weights_runs_on_a_gpu_below_capability_8(tmp_path, monkeypatch):
    """This GPU poses as a T4, whose cuBLAS has no bf16 matmul into fp32."""
    mm = torch.mm

    def old_mm(left, right, **options):
        assert not (options.get("out_dtype") and left.dtype == torch.bfloat16)
        return mm(left, right, **options)

    monkeypatch.setattr(torch, "mm", old_mm)
    monkeypatch.setitem(capabilities.TABLE, ("cuda", detect(DEVICE).capability), capabilities.TOO_OLD)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(ops, "uses_triton", ops.uses_triton.__wrapped__)
    config = GRPOConfig(**settings(tmp_path, bf16=None), num_generations=2, max_completion_length=20)
    trainer = GRPOTrainer(
        tiny(dtype=torch.bfloat16), even_share, config, prompts(), None, tokenizer(), peft_config=lora()
    )
    trainer.train()
    assert not config.bf16 and max(logged(trainer, "mismatch/kl")) < 1e-2 and min(logged(trainer, "grad_norm")) > 0
