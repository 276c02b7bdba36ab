import torch

from trainer_ext.kernels import logits as logits_kernel
from trainer_ext.kernels.moe.act_and_mul import act_and_mul
from trainer_ext.kernels.moe.router import route, topk
from trainer_ext.kernels.operands import Activation, RoutingRule

from . import EXPERTS, HIDDEN, TOP_K, empty


def launch_kernels(found):
    forced_ids = empty(64, TOP_K, dtype=torch.int16)
    per_expert = empty(EXPERTS, dtype=torch.float32)
    for rule, choice_bias, expert_scale in (
        (RoutingRule(TOP_K), None, None),
        (RoutingRule(TOP_K, renormalize=False), None, None),
        (RoutingRule(TOP_K, logit_scale=0.02, return_probs=True), None, per_expert),
        (RoutingRule(TOP_K, "sigmoid", eps=1e-20, weight_scale=2.5, num_groups=8, top_groups=4), per_expert, None),
    ):
        logits = empty(64, EXPERTS).requires_grad_()
        output = route(logits, rule, torch.bfloat16, forced_ids, choice_bias, expert_scale, found)
        outputs = [each for each in (output.weights, output.probs) if each is not None]
        torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])
    topk(empty(64, EXPERTS, dtype=torch.float32), TOP_K)
    for tokens, dtype in ((64, torch.float32), (8192, torch.float32), (64, torch.bfloat16)):
        logits_kernel.logits(empty(tokens, HIDDEN), empty(EXPERTS, HIDDEN, dtype=dtype), per_expert, dtype, found)

    gate = empty(64, 2112).requires_grad_()
    for activation in (
        Activation("gelu_tanh"),
        Activation(softcap=2.0, up_softcap=3.0),
        Activation("relu2", "ungated"),
    ):
        hidden = act_and_mul(gate, gate if activation.gated else None, activation, found)
        hidden.backward(torch.empty_like(hidden))
