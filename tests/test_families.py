"""Each family, tiny, against stock transformers and PEFT."""

import copy
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from support.parity import check_logits_and_gradients
from support.tiny import (
    FAMILIES,
    adapter_weights,
    even_share,
    forward_logprobs,
    logged,
    pair,
    prompts,
    settings,
    stock_greedy,
    tiny,
    token_lists,
    tokenizer,
)  # fmt: skip

from trainer_ext import GRPOConfig, GRPOTrainer, generate, load_model

OWN_CACHE = {"qwen3_next", "qwen3_5_moe_text", "nemotron_h"}
DEFAULT_TARGETS = LoraConfig(r=2, lora_alpha=3, init_lora_weights=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path, caplog):
    base = tiny(family)
    untouched = copy.deepcopy(base)
    ours, stock = pair(base, DEFAULT_TARGETS)
    adapted = list(adapter_weights(ours))
    assert any("experts" in name for name in adapted) == (family != "llama")
    assert any("attn" in name or "mixer.q_proj" in name for name in adapted)
    assert not any(re.search(r"\.(gate|router)\.", name) for name in adapted)
    check_logits_and_gradients(ours, stock)

    lists = token_lists(1, 7, 19)
    out = generate(ours, lists, max_new_tokens=9, do_sample=False)
    assert out.completion_ids == [stock_greedy(stock, prompt, 9) for prompt in lists]
    expected = forward_logprobs(stock, lists[2], out.completion_ids[2])
    torch.testing.assert_close(torch.tensor(out.logprobs[2]), expected, atol=2e-4, rtol=0)
    assert ("through transformers' cache" in caplog.text) == (family in OWN_CACHE)
    assert "slower PyTorch loop" not in caplog.text
    assert "without CUDA graphs" not in caplog.text

    before = adapter_weights(ours)
    config = GRPOConfig(**settings(tmp_path, max_steps=1), num_generations=2, max_completion_length=6, temperature=0.8)
    trainer = GRPOTrainer(ours, even_share, config, prompts(), processing_class=tokenizer())
    trainer.train()
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3
    assert all(not torch.equal(before[name], after) for name, after in adapter_weights(ours).items())
    assert "Routing is not replayed" not in caplog.text
    assert logged(trainer, "mismatch/routing_flips") == [0] * (family != "llama")

    trainer.save_model(tmp_path / "adapter")
    theirs = PeftModel.from_pretrained(copy.deepcopy(untouched), tmp_path / "adapter", is_trainable=True)
    theirs.save_pretrained(tmp_path / "back")
    check_logits_and_gradients(ours.eval(), theirs)
    check_logits_and_gradients(load_model(untouched, adapter=tmp_path / "back"), theirs)


def test_an_activation_that_is_not_fused_is_right_and_says_so(caplog):
    check_logits_and_gradients(*pair(tiny(hidden_act="gelu")))
    assert caplog.text.count("do not fuse its activation") == 1


def test_the_docs_list_exactly_these_families():
    text = (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| [^|]+ \| `(\w+)` \| (?!Rollouts)([^|]+) \|", text, re.MULTILINE))
    assert rows == {family: "transformers' cache" if family in OWN_CACHE else "pages and graphs" for family in FAMILIES}
