"""Every trained weight is held in fp32, and a 16-bit model computes as before around it."""

import copy

import pytest
import torch
from peft import get_peft_model
from support.exports import distance, logits
from support.tiny import (
    DEVICE,
    even_share,
    exchanges,
    forward_logprobs,
    logged,
    lora,
    prompts,
    saved,
    settings,
    tiny,
    tokenizer,
)

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, generate, load_model

GRPO = {"num_generations": 2, "max_completion_length": 4, "max_steps": 2, "learning_rate": 1e-6}
# Families with biases in attention, in the router and the experts, and in a convolution.
FULL_WEIGHTS = [
    ("qwen3_moe", {"modules_to_save": ["embed_tokens", "lm_head", "q_norm", "input_layernorm", "model.norm"]}),
    ("qwen3_moe", {"trainable_token_indices": [5, 6, 49]}),
    ("qwen2_moe", {"bias": "all"}),
    ("gpt_oss", {"bias": "all"}),
    ("nemotron_h", {"bias": "all", "target_parameters": None}),
]


def tiny_bf16(family="qwen3_moe", **changes):
    return tiny(family, torch.bfloat16, **changes)


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def moved_fraction(trainer):
    """Train, and return the fraction of the values that changed, among the trained weights that are not LoRA's."""
    weights = [weight for name, weight in trained_weights(trainer.model).items() if "lora_" not in name]
    assert {weight.dtype for weight in weights} == {torch.float32}
    before = torch.cat([weight.detach().flatten() for weight in weights])
    trainer.train()
    return (torch.cat([weight.detach().flatten() for weight in weights]) != before).float().mean()


@pytest.mark.parametrize("by_name", [True, False])
def test_a_full_fine_tune_of_a_bf16_model_moves_its_weights(tmp_path, by_name):
    folder = saved(tmp_path / "base", tiny_bf16(num_hidden_layers=1))
    config = GRPOConfig(**settings(tmp_path / "out", **GRPO, beta=0.1, model_init_kwargs={"dtype": None}))
    trainer = GRPOTrainer(folder if by_name else load_model(folder), even_share, config, prompts())
    assert moved_fraction(trainer) > 0.8
    assert logged(trainer, "kl")[0] < 1e-9
    trainer.save_model()
    assert distance(load_model(tmp_path / "out"), trainer.model) < 1e-6


def test_a_dtype_that_the_user_sets_is_kept_for_a_full_fine_tune(tmp_path, caplog):
    config = SFTConfig(**settings(tmp_path / "out", model_init_kwargs={"dtype": "bfloat16"}))
    trainer = SFTTrainer(saved(tmp_path / "base"), config, train_dataset=exchanges())
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.bfloat16}
    assert "small updates are rounded away" in caplog.text


def test_the_frozen_part_of_a_model_stays_in_bf16(tmp_path):
    model = tiny_bf16().requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    config = GRPOConfig(**settings(tmp_path, **GRPO))
    trainer = GRPOTrainer(model, even_share, config, prompts(), processing_class=tokenizer())
    assert {weight.dtype for weight in model.model.layers[0].parameters()} == {torch.bfloat16}
    assert moved_fraction(trainer) > 0.8


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "options"), FULL_WEIGHTS, ids=lambda value: str(value)[:24])
def test_full_weights_beside_lora_compute_as_in_peft(family, options, autocast):
    base = tiny_bf16(family)
    stock = copy.deepcopy(base)
    torch.manual_seed(1)
    ours = load_model(base, lora(**options))
    torch.manual_seed(1)
    stock = get_peft_model(stock, lora(**options))
    assert {weight.dtype for weight in trained_weights(ours).values()} == {torch.float32}
    assert ours.dtype == torch.bfloat16
    ids = torch.tensor([[49, 5, 6, 20, 31, 7, 8, 9]], device=DEVICE)
    ours.activation_checkpointing_enable()
    for model in (ours, stock):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model.train()(input_ids=ids, labels=ids).loss
        loss.backward()
    names = [name for name in trained_weights(stock) if "lora_" not in name]
    got, wanted = (torch.cat([m.get_parameter(name).grad.float().flatten() for name in names]) for m in (ours, stock))
    assert (got - wanted).norm() < 0.15 * wanted.norm()

    out = generate(ours, [[49, 5, 6]], max_new_tokens=4)
    reference = forward_logprobs(stock.eval(), [49, 5, 6], out.completion_ids[0])
    torch.testing.assert_close(torch.tensor(out.logprobs[0]), reference, atol=0.1, rtol=0)


@pytest.mark.parametrize("weight_format", ["auto", "fp8"])
def test_full_weights_move_and_reload_unrounded(tmp_path, weight_format):
    folder = saved(tmp_path / "base", tiny_bf16("qwen2_moe", num_hidden_layers=1))
    config = GRPOConfig(**settings(tmp_path / "out", **GRPO, weight_format=weight_format, bf16=DEVICE.type == "cuda"))
    adapter = lora(modules_to_save=["lm_head", "post_attention_layernorm"], bias="all")
    trainer = GRPOTrainer(folder, even_share, config, prompts(), peft_config=adapter)
    assert moved_fraction(trainer) > 0.8
    trainer.save_model()
    torch.testing.assert_close(
        trained_weights(load_model(tmp_path / "out")), trained_weights(trainer.model), atol=0, rtol=0
    )


def test_the_model_can_still_be_cast_and_merged():
    model = load_model(tiny_bf16("qwen2_moe"), lora(bias="all", modules_to_save=["embed_tokens", "input_layernorm"]))
    before = logits(model)
    for changed in (copy.deepcopy(model).float(), model.merge_and_unload()):
        assert (logits(changed) - before).norm() < 0.1 * before.norm()
