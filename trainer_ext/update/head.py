"""Log-probs and entropies from fp32 logits, a few hundred tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class Scaling:
    """What a family does to its head's output, and then the temperature."""

    factor: float
    cap: float | None
    temperature: float

    @classmethod
    def of(cls, config: Any, temperature: float) -> "Scaling":
        given = [getattr(config, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier")]
        factor = next((value for value in given if value is not None), None)
        if factor is None:
            divisor = getattr(config, "logits_scaling", None) or 1.0
            factor = divisor if config.model_type == "hyperclovax" else 1 / divisor
        return cls(factor, getattr(config, "final_logit_softcapping", None), temperature)

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.factor / self.cap).tanh_().mul_(self.cap / self.temperature)
        return logits if self.factor == self.temperature else logits.mul_(self.factor / self.temperature)

    def slope(self, scores: Tensor) -> Tensor | float:
        bend = 1 - (scores * (self.temperature / self.cap)).square() if self.cap else 1.0
        return bend * (self.factor / self.temperature)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32. Only CUDA gets there from 16-bit operands without converting them."""
    if right.dtype == torch.float32:
        return left.float() @ right
    return torch.mm(left.to(right.dtype), right, out_dtype=torch.float32)  # type: ignore[call-overload]


def _scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    logits = _product(hidden, weight.T)
    return scaling(logits if bias is None else logits.add_(bias))


class _LogProbs(torch.autograd.Function):
    """Backward computes the logits again, so only one chunk of them ever exists."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scaling: Scaling
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.scaling, ctx.rows = scaling, max(1, CHUNK_LOGITS // len(weight) // 128) * 128
        matrix = weight if weight.is_cuda else weight.float()
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for start in range(0, len(hidden), ctx.rows):
            at = slice(start, start + ctx.rows)
            logprobs = _scores(hidden[at], matrix, bias, scaling).log_softmax(1)
            chosen[at] = logprobs.gather(1, targets[at, None])[:, 0]
            entropy[at] = -logprobs.exp().mul_(logprobs).sum(1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        matrix = weight if weight.is_cuda else weight.float()
        by_logprob = torch.zeros_like(entropy) if by_logprob is None else by_logprob
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for start in range(0, len(hidden), ctx.rows):
            at = slice(start, start + ctx.rows)
            scores = _scores(hidden[at], matrix, bias, ctx.scaling)
            pull = by_logprob[at, None]
            if by_entropy is not None:
                pull = pull + by_entropy[at, None] * (scores.log_softmax(1) + entropy[at, None])
            slope = ctx.scaling.slope(scores)
            grad = scores.softmax(1).mul_(pull * -slope)
            del scores
            own = slope.gather(1, targets[at, None]) if isinstance(slope, Tensor) else slope
            grad.scatter_add_(1, targets[at, None], by_logprob[at, None] * own)
            grad_hidden[at] = _product(grad, matrix)
            if grad_weight is not None:
                grad_weight += _product(grad.T, hidden[at].to(matrix.dtype))
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None


def most_likely(hidden: Tensor, head: nn.Linear) -> Tensor:
    matrix = head.weight if head.weight.is_cuda else head.weight.float()
    chunks = hidden.to(matrix.device).split(max(1, CHUNK_LOGITS // len(matrix)))
    return torch.cat([_scores(chunk, matrix, head.bias, Scaling(1, None, 1)).argmax(1) for chunk in chunks])


def token_logprobs(hidden: Tensor, head: nn.Linear, targets: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """For [tokens, hidden] and [tokens]: each target's log-prob, and each distribution's entropy."""
    device = head.weight.device
    with torch.autocast(device.type, enabled=False):
        results = _LogProbs.apply(hidden.to(device), head.weight, head.bias, targets.to(device), scaling)
    return results[0].to(targets.device), results[1].to(targets.device)
