import torch

from trainer_ext.kernels import logits as logits_kernel
from trainer_ext.kernels.logprobs import logits_grad, token_stats
from trainer_ext.kernels.logprobs_ref import LogitTransform
from trainer_ext.kernels.sampling import gumbel_max_sample, logsumexp

from . import HIDDEN, VOCAB_SIZE, empty


def launch_kernels(found):
    for tokens in (8, 896) if found.hopper else ():
        logits_kernel.logits(empty(tokens, HIDDEN), empty(VOCAB_SIZE, HIDDEN), None, torch.float32, found)
    logits = empty(8, VOCAB_SIZE, dtype=torch.float32)
    logsumexp(logits)
    gumbel_max_sample(logits, empty(8, dtype=torch.int64), empty(8, dtype=torch.int32))
    targets = empty(8, dtype=torch.int64)
    for transform in (LogitTransform(), LogitTransform(softcap=30.0)):
        stats = token_stats(logits, targets, transform)
        logits_grad(logits, targets, transform, stats, stats.lse, stats.lse, torch.bfloat16)
