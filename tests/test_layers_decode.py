"""A decode step on the kernels: its tokens are stock's, and it leaves its sums to the kernels that read them."""

import pytest
import torch
from peft import LoraConfig
from support.kernel_cases import recorded_launches
from support.tiny import forward_logprobs, lora, pair, tiny, token_lists

from trainer_ext import generate
from trainer_ext.models.inspection import base_model, decoder_layers
from trainer_ext.platforms import ops
from trainer_ext.rollout.model_runner import ModelRunner

pytest.importorskip("triton")

OTHER_FAMILIES = ["gpt_oss", "gemma4_text", "glm4_moe_lite", "qwen3_5_moe_text", "olmoe", "minimax_m2", "nemotron_h"]


def decode_on_kernels(ours, stock, monkeypatch):
    """Compare two tokens with stock, and return the first decode step's launches. A CPU interprets only decode."""
    decode = ModelRunner._decode
    steps = []

    def recorded_decode(*args):
        with monkeypatch.context() as patch, recorded_launches() as launches:
            patch.setattr(ops, "uses_triton", lambda _: True)
            decode(*args)
        steps.append(launches)

    monkeypatch.setattr(ModelRunner, "_decode", recorded_decode)
    prompts = token_lists(3, 5)
    out = generate(ours, prompts, max_new_tokens=1, do_sample=False)
    for prompt, completion, logprobs in zip(prompts, out.completion_ids, out.logprobs, strict=True):
        expected = forward_logprobs(stock, prompt, completion)
        torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-4, rtol=0)
    return steps[0]


def test_a_layer_has_one_gemm_on_each_side_of_attention_and_no_launch_that_only_sums(monkeypatch):
    launches = decode_on_kernels(*pair(tiny(num_hidden_layers=2), lora()), monkeypatch)
    assert launches.count("_skinny_gemm_kernel") == 4
    assert "_finish_sum_kernel" not in launches


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families(family, monkeypatch):
    config = LoraConfig(r=2, init_lora_weights=False)
    assert "_skinny_gemm_kernel" in decode_on_kernels(*pair(tiny(family), config), monkeypatch)


@pytest.mark.parametrize("name", ["self_attn", "self_attn.k_proj", "self_attn.o_proj", "mlp", "mlp.experts"])
def test_a_hook_still_gets_its_modules_output(name, monkeypatch):
    def halve(module, inputs, output):
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    models = pair(tiny(num_hidden_layers=1), lora(target_parameters=None))
    for model in models:
        decoder_layers(base_model(model))[0].get_submodule(name).register_forward_hook(halve)
    decode_on_kernels(*models, monkeypatch)
