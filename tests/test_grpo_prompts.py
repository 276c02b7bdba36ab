"""What GRPOTrainer makes of chat prompts."""

import pytest
from datasets import Dataset
from support.data_files import calling, tokenizer_for, user
from support.tiny import even_share, settings, tiny

from trainer_ext import GRPOConfig, GRPOTrainer
from trainer_ext.errors import InputError

RESULT = {"role": "tool", "content": "Sunny"}
ARGUMENTS = [{"city": "Rome"}, {"days": 3}]


def tokenized(folder, prompts, vocabulary):
    config = GRPOConfig(**settings(folder, num_generations=2))
    model = tiny("llama", vocab_size=len(vocabulary), num_hidden_layers=1)
    dataset = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(model, even_share, config, dataset, processing_class=vocabulary)
    return trainer._tokenize_prompts(list(trainer.train_dataset["prompt"]))[0]


@pytest.mark.parametrize(
    ("prompts", "clean"),
    [
        ([[{"from": "human", "value": text}] for text in "ab"], [[user(text)] for text in "ab"]),
        ([[user("go"), calling(each), RESULT] for each in ARGUMENTS], None),
        (
            [[user("go"), calling(text), RESULT] for text in ('{"city":"Rome"}', '{"days":3}')],
            [[user("go"), calling(each), RESULT] for each in ARGUMENTS],
        ),
    ],
    ids=["ShareGPT roles", "nulls that Arrow adds", "arguments as text"],
)
def test_a_chat_prompt_reaches_the_model_as_written(tmp_path, prompts, clean):
    vocabulary = tokenizer_for("qwen3_5_think")
    wanted = vocabulary.apply_chat_template(clean or prompts, add_generation_prompt=True)["input_ids"]
    assert tokenized(tmp_path, prompts, vocabulary) == wanted


def test_a_role_that_the_template_would_leave_out_is_refused(tmp_path):
    with pytest.raises(InputError, match="the role `developer`"):
        tokenized(tmp_path, [[{"role": "developer", "content": "a"}, user("b")]] * 2, tokenizer_for("qwen3"))
