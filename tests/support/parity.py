"""Compare a model of ours with stock transformers and PEFT."""

import copy

import torch
from peft import get_peft_model

from support.tiny import DEVICE, adapter_weights, token_lists


def check_logits_and_gradients(ours, stock):
    ids = torch.tensor(token_lists(15, 15), device=DEVICE)
    outputs = [model(input_ids=ids, labels=ids) for model in (ours, stock)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=2e-4, rtol=1e-4)
    grads = []
    for model, output in zip((ours, stock), outputs, strict=True):
        output.loss.backward()
        grads.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        model.zero_grad()
    torch.testing.assert_close(*grads, atol=1e-5, rtol=2e-3)
    assert all(grad.any() for grad in grads[0].values())


def with_adapter_of(ours, stock):
    """Give a stock model the adapter that ours has, through stock PEFT."""
    config = copy.deepcopy(ours.peft_config["default"])
    config.base_model_name_or_path = None
    stock = get_peft_model(stock, config)
    assert adapter_weights(stock).keys() == adapter_weights(ours).keys()
    stock.load_state_dict(adapter_weights(ours), strict=False)
    return stock.eval()
