"""Activation checkpointing recomputes a layer as its forward ran."""

import pytest
import torch
from support.tiny import DEVICE, lora, tiny, token_lists

from trainer_ext import load_model

IDS = torch.tensor(token_lists(11, 11), device=DEVICE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_keeps_the_routing_of_the_forward(reentrant):
    def gradients(checkpointed, nudge):
        base = tiny()
        router = base.model.layers[0].mlp.gate
        # Experts 1 and 2 are all but tied for second place, for every token.
        lift = torch.nn.functional.normalize(torch.randn(64, device=DEVICE), dim=0)
        router.weight.data = torch.stack([lift, 0.5 * lift, 0.5 * lift, 0 * lift])
        router.weight.data[1:3, 0] += torch.tensor([1e-6, -1e-6], device=DEVICE)
        calls = []

        def push(_, args):
            calls.append(1)
            return (args[0] - (args[0] @ lift)[:, None] * lift + lift,)

        def tip(module, args):
            if nudge and len(calls) == 2:
                module.weight.data[1:3] = module.weight.data[[2, 1]]

        router.register_forward_pre_hook(push)
        router.register_forward_pre_hook(tip)
        model = load_model(base, lora()).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        model(input_ids=IDS, labels=IDS).loss.backward()
        assert len(calls) == 1 + checkpointed
        return [p.grad for p in model.parameters() if p.requires_grad]

    plain = gradients(False, False)
    torch.testing.assert_close(gradients(True, False), plain, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(gradients(True, True), plain, atol=1e-5, rtol=1e-3)
