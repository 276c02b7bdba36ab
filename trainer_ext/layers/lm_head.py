"""The LM head of rollouts and of every loss. Its logits are fp32: bf16 ones are a large part of the mismatch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from ..kernels.logprobs_ref import LogitTransform, TokenStats, token_stats
from ..log import log_once
from ..platforms import ops
from ..platforms.capabilities import capability
from ..platforms.device import detect
from .linear import Linear
from .overrides import HFModule

MAX_CHUNK_LOGITS = 2**27  # 512 MiB of fp32 logits exist at a time.
LM_HEAD_BYTES = 2 * 4 * MAX_CHUNK_LOGITS  # A chunk of logits in fp32, and at most as much for their gradient.


class TokenScores(NamedTuple):
    """For each token: its log-prob, whether it is the most likely one, and three figures of its distribution.

    Only `logprobs` and `entropies` have gradients.
    """

    logprobs: Tensor
    entropies: Tensor
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor

    @classmethod
    def of(cls, stats: TokenStats) -> "TokenScores":
        return cls(stats.logprob, stats.entropy, stats.is_top1, stats.mean_logit, stats.log_sum_sq_probs)


@dataclass(frozen=True)
class LMHead:
    """A model's output layer. `weight` is None unless that is a plain matrix, and `module` then has to be called."""

    module: HFModule
    weight: Tensor | None
    bias: Tensor | None
    transform: LogitTransform
    batch_invariant: bool = False

    @classmethod
    def of(
        cls,
        module: HFModule,
        transform: LogitTransform,
        dtype: torch.dtype | None = None,
        batch_invariant: bool = False,
    ) -> "LMHead":
        """`dtype` is that of the matmul's operands, and by default the weight's own."""
        if isinstance(module, ModulesToSaveWrapper):
            active = [] if module.disable_adapters else module.active_adapters
            copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
            module = copies[0] if copies else module.original_module
        if type(module) not in (nn.Linear, Linear) or module.weight.is_meta:
            log_once("The LM head is adapted or offloaded, so its own forward computes the logits, and rounds them.")
            return cls(module, None, None, transform)
        weight = module.weight
        # Only CUDA multiplies 16-bit operands into an fp32 result, and only from capability 8.0.
        has_mixed_matmul = weight.is_cuda and capability(detect(weight.device)).bf16
        weight = weight.to((dtype or weight.dtype) if has_mixed_matmul else torch.float32)
        return cls(module, weight, module.bias, transform, batch_invariant)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the transformed fp32 logits of `hidden` [tokens, hidden]. For use without gradients."""
        return self.transform(self.raw_logits(hidden))

    def raw_logits(self, hidden: Tensor) -> Tensor:
        """Return the same before the transform."""
        if self.weight is None:
            return self.module(hidden).float()
        return _raw_logits(hidden.to(self.weight.device), self.weight, self.bias, self.batch_invariant)

    def score(self, hidden: Tensor, targets: Tensor) -> TokenScores:
        """Score `targets` [tokens] after `hidden` [tokens, hidden], a chunk of logits at a time."""
        if self.weight is None:
            size = _chunk_size(self.module.weight)
            pairs = zip(hidden.split(size), targets.split(size), strict=True)
            chunks = [checkpoint(self._score_through_module, *pair, use_reentrant=False) for pair in pairs]
            return TokenScores(*map(torch.cat, zip(*chunks, strict=True)))
        device = self.weight.device
        with torch.autocast(device.type, enabled=False), torch.accelerator.device_index(device.index):
            scores = _ChunkedLogProbs.apply(
                hidden.to(device), self.weight, self.bias, targets.to(device), self.transform, self.batch_invariant
            )
        return TokenScores(*(each.to(targets.device) for each in scores))

    def _score_through_module(self, hidden: Tensor, targets: Tensor) -> TokenScores:
        return score_logits(self.module(hidden), targets, self.transform)


def score_logits(logits: Tensor, targets: Tensor, transform: LogitTransform) -> TokenScores:
    """Score `targets` [tokens] under `logits` [tokens, vocab] that already exist."""
    return TokenScores.of(token_stats(logits.float().to(targets.device), targets, transform))


def _chunk_size(weight: Tensor) -> int:
    """Return the tokens of a chunk, in whole matmul tiles."""
    return max(1, MAX_CHUNK_LOGITS // len(weight) // 128) * 128


def _matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    if right.dtype == torch.float32:
        return left.float() @ right
    return torch.mm(left.to(right.dtype), right, out_dtype=torch.float32)  # type: ignore[call-overload]


def _raw_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    if batch_invariant:
        return ops.logits(hidden, weight, bias, torch.float32)
    logits = _matmul_fp32(hidden, weight.T)
    return logits if bias is None else logits.add_(bias)


class _ChunkedLogProbs(torch.autograd.Function):
    """Backward computes the logits again, so only one chunk of them ever exists."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        batch_invariant: bool,
    ) -> tuple[Tensor, ...]:
        size = _chunk_size(weight)
        token_stats = ops.logprob_ops(weight.device).token_stats
        chunks = [
            token_stats(_raw_logits(rows, weight, bias, batch_invariant), chunk_targets, transform)
            for rows, chunk_targets in zip(hidden.split(size), targets.split(size), strict=True)
        ]
        stats = TokenStats(*map(torch.cat, zip(*chunks, strict=True)))
        ctx.transform = transform
        ctx.batch_invariant = batch_invariant
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(stats.is_top1, stats.mean_logit, stats.log_sum_sq_probs)
        ctx.save_for_backward(hidden, weight, bias, targets, *stats)
        return tuple(TokenScores.of(stats))

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_logprob: Tensor | None, grad_entropy: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, *stats = ctx.saved_tensors
        logits_grad = ops.logprob_ops(weight.device).logits_grad
        if grad_logprob is None:
            grad_logprob = torch.zeros_like(stats[0])
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        size = _chunk_size(weight)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            grad_logits = logits_grad(
                _raw_logits(hidden[rows], weight, bias, ctx.batch_invariant),
                targets[rows],
                ctx.transform,
                TokenStats(*(each[rows] for each in stats)),
                grad_logprob[rows],
                None if grad_entropy is None else grad_entropy[rows],
                weight.dtype,
            )
            grad_hidden[rows] = _matmul_fp32(grad_logits, weight)
            if grad_weight is not None:
                grad_weight += _matmul_fp32(grad_logits.T, hidden[rows].to(weight.dtype))
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            del grad_logits  # Before the next chunk's are made.
        return grad_hidden, grad_weight, grad_bias, None, None, None
