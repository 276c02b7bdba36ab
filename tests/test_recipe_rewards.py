"""The rewards that a recipe can name."""

from types import SimpleNamespace

import pytest
from support.data_files import assistant, calling, tokenizer_for, user

from trainer_ext.recipe.rewards import final_number_reward, load_reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("7/2", "1/2", 0),
        (r"\boxed{1/2}", "1/2", 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"\frac{1}{3}", r"\frac{1}{2}", 0),
        ("0.00001", 1e-5, 1),
        ("50", " +50 % ", 1),
        ("-1200", "-$1,200.00", 1),
        ("18", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("none", "none", 0),
        ("<think>Is it 42? Let me", 42, 0),
        (r"<think>\boxed{41}?</think>42", 42, 1),
        ("<think>42</think>I cannot say.", 42, 0),
    ],
)
def test_the_reward_compares_values_after_the_reasoning(completion, answer, reward):
    assert final_number_reward([completion, [assistant(completion)]], [answer] * 2) == [reward] * 2


def bound_reward(template, special_tokens=(), **template_kwargs):
    tokenizer = tokenizer_for(template)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens)})
    reward = load_reward("final_number_reward", None, 16)
    reward.bind(
        SimpleNamespace(processing_class=tokenizer, chat_template=None, tools=[], chat_template_kwargs=template_kwargs)
    )
    return reward, tokenizer


HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("template", "special_tokens", "options", "sampled", "wanted"),
    [
        ("qwen3", (), {}, "It is 42", 1),
        ("qwen3_5_think", (), {}, "Is it 42", 0),
        ("qwen3_5_think", (), {}, "Is it 41?</think>42<|im_end|>", 1),
        ("qwen3_5_think", (), {"enable_thinking": False}, "It is 42", 1),
        ("deepseek_r1_distill", (), {}, "Is it 42", 0),
        ("gptoss", HARMONY, {}, "<|channel|>analysis<|message|>Is it 42", 0),
        ("gptoss", HARMONY, {}, f"<|channel|>analysis<|message|>Is it 42?{FINAL}No idea.", 0),
        ("gptoss", HARMONY, {}, f"<|channel|>analysis<|message|>Is it 4{FINAL}42", 1),
        ("gemma4_v10", ("<|channel>", "<channel|>"), {"enable_thinking": True}, "<|channel>thought\n42", 0),
        ("gemma4_v10", ("<|channel>", "<channel|>"), {"enable_thinking": True}, "<|channel>thought\n4<channel|>42", 1),
        ("mistral_large_4", ("[THINK]", "[/THINK]"), {}, "[THINK]Is it 42", 0),
    ],
)
def test_unfinished_reasoning_earns_nothing_in_any_family(template, special_tokens, options, sampled, wanted):
    reward, tokenizer = bound_reward(template, special_tokens, **options)
    ids = tokenizer.encode(sampled)
    completion = [assistant(tokenizer.decode(ids, skip_special_tokens=True))]
    prompt = [user("What is 6 times 7? You may use <think>")]
    assert reward(prompts=[prompt], completions=[completion], completion_ids=[ids], answer=["42"]) == [wanted]


def test_the_output_of_a_tool_is_not_the_answer():
    reward, tokenizer = bound_reward("qwen3")
    turns = [calling({"x": 6}), {"role": "tool", "content": "42"}, assistant("42")]
    ids = tokenizer.encode("<think>6</think> call 6, result 42")
    assert reward([[user("?")]] * 2, [turns[:2], turns], [ids] * 2, answer=[42] * 2) == [0, 1]


@pytest.mark.parametrize("limit", [100, 8000])
def test_the_overlong_punishment_follows_max_completion_length(limit):
    punishment = load_reward("get_soft_overlong_punishment", None, limit)
    assert punishment([[5] * (limit * tenths // 10) for tenths in (8, 9, 10)]) == [0, -0.5, -1]
