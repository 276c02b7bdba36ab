"""Multi-turn GRPO: every turn runs on our engine."""

import pytest
import torch
from datasets import Dataset
from support.tiny import chat_tokenizer, even_share, logged, lora, settings, tiny
from trl.trainer import grpo_trainer

from trainer_ext import GRPOConfig, GRPOTrainer

RESULT = "the tool's own words"


def look_up() -> str:
    """Look."""
    return RESULT


class Environment:
    def reset(self, **_):
        return None

    def look_up(self) -> str:
        """Look."""
        return RESULT


def parse_response(tokenizer, ids, **_):
    """A random model writes no tool call, so half of its turns are read as one."""
    calls = [{"type": "function", "function": {"name": "look_up", "arguments": {}}}]
    return {"role": "assistant", "content": "text", **({"tool_calls": calls} if ids and ids[0] % 2 else {})}


@pytest.mark.parametrize(
    "given", [{"tools": [look_up]}, {"environment_factory": Environment}], ids=["tools", "environment"]
)
def test_turns_are_sampled_from_the_policy_and_tool_output_is_masked(tmp_path, given, monkeypatch):
    monkeypatch.setattr(grpo_trainer, "parse_response", parse_response)
    words, batches, prefilled = chat_tokenizer(), [], []
    model = tiny(vocab_size=len(words))
    model.generate = None
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n} + 1?"}]} for n in range(4)])
    config = GRPOConfig(
        **settings(tmp_path, max_steps=2, per_device_train_batch_size=8), num_generations=4, max_completion_length=200,
        max_tool_calling_iterations=2, generation_kwargs={"eos_token_id": list(range(1, len(words), 8))},
    )  # fmt: skip
    trainer = GRPOTrainer(model, even_share, config, rows, processing_class=words, peft_config=lora(), **given)
    compute_loss = trainer._compute_loss
    trainer._compute_loss = lambda model, batch: batches.append(batch) or compute_loss(model, batch)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: prefilled.append(ids[0].numel()) if not torch.is_grad_enabled() and ids[0].numel() > 8 else None
    )
    trainer.train()

    assert min(logged(trainer, "tools/call_frequency")) > 0.3
    for batch in batches:
        ids, present, sampled = batch["completion_ids"], batch["completion_mask"].bool(), batch["tool_mask"].bool()
        assert RESULT in words.decode(ids[present & ~sampled]) and RESULT not in words.decode(ids[present & sampled])
    assert max(logged(trainer, "mismatch/max_logprob_gap")) < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0, 0]
    # Each of the two prompts of a step is prefilled once, and later turns add little more than the tool's output.
    tool_tokens = sum((b["completion_mask"] * (1 - b["tool_mask"])).sum().item() for b in batches)
    assert sum(prefilled) < 4 * batches[0]["prompt_ids"].shape[1] + 1.5 * tool_tokens + 200


def test_an_environment_takes_a_prompt_of_over_half_the_context(tmp_path, caplog):
    words = chat_tokenizer()
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "q" * size}]} for size in (700, 1300, 700)])
    config = GRPOConfig(**settings(tmp_path, max_steps=1), num_generations=2, max_completion_length=4)
    model = tiny(vocab_size=len(words), max_position_embeddings=1400, num_hidden_layers=1)
    trainer = GRPOTrainer(
        model, even_share, config, rows, None, words, peft_config=lora(), environment_factory=Environment
    )
    assert trainer.train().global_step == 1
    # The second row is too long only with the environment's tools in its template.
    assert len(trainer.train_dataset) == 2 and "The first is row 2" in caplog.text


def test_printed_completions_stay_plain_text(tmp_path, capsys):
    words = chat_tokenizer()
    rows = Dataset.from_dict({"prompt": ["\x1b]0;title\x07 [/bold] [link=x]"] * 2})
    config = GRPOConfig(
        **settings(tmp_path, max_steps=1), num_generations=2, max_completion_length=9, log_completions=True
    )
    GRPOTrainer(tiny(vocab_size=len(words)), even_share, config, rows, None, words, peft_config=lora()).train()
    printed = capsys.readouterr().out
    assert "\\x1b]0;" in printed and "[/bold]" in printed and "\x1b]" not in printed
    assert (
        Dataset.from_parquet(str(tmp_path / "completions/completions_00001.parquet"))[0]["prompt"] == rows[0]["prompt"]
    )
