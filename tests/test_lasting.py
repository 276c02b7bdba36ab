"""A run that is stopped at any moment resumes, and ends as if it had not been."""

import gc
import json
import os
import signal

import pytest
import torch
from test_grpo import build
from tiny import adapter_weights, even_share, exchanges, logged, lora, prompts, settings, tiny, tokenizer
from transformers import TrainerCallback, TrainerState

from trainer_ext import SFTConfig, SFTTrainer

RUN = {"max_steps": 7, "num_iterations": 2, "steps_per_generation": 2, "per_device_train_batch_size": 6}


@pytest.fixture(autouse=True)
def interrupts():
    """A shell's background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = build(tmp_path_factory.mktemp("run"), **RUN)
    trainer.train()
    return adapter_weights(trainer.model)


def assert_resumes(folder, unbroken):
    trainer = build(folder, **RUN)
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(adapter_weights(trainer.model), unbroken, atol=1e-6, rtol=0)
    assert max(logged(trainer, "mismatch/kl")) < 1e-8


class Signal(TrainerCallback):
    def __init__(self, event, step, number):
        setattr(
            self,
            event,
            lambda args, state, *_, **__: os.kill(os.getpid(), number) if state.global_step == step else None,
        )


@pytest.mark.parametrize(
    ("event", "step", "number", "saved"),
    [("on_step_begin", 3, signal.SIGTERM, 3), ("on_optimizer_step", 1, signal.SIGINT, 2),
     ("on_pre_optimizer_step", 3, signal.SIGTERM, 4), ("on_log", 5, signal.SIGINT, 5)],
)  # fmt: skip
def test_a_signal_first_saves_the_last_whole_step(tmp_path, unbroken, event, step, number, saved):
    trainer = build(tmp_path, **RUN)
    trainer.add_callback(Signal(event, step, number))
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{saved}"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes(tmp_path, unbroken)


def test_a_stop_does_not_write_a_whole_checkpoint_again(tmp_path, unbroken):
    trainer, saves = build(tmp_path, **RUN, save_strategy="steps", save_steps=3), []
    save = trainer.save_model
    trainer.save_model = lambda *args, **kwargs: saves.append(save(*args, **kwargs))
    trainer.add_callback(Signal("on_step_begin", 3, signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer.train()
    assert len(saves) == 1
    assert_resumes(tmp_path, unbroken)


def test_a_checkpoint_is_marked_whole_after_all_its_other_files(tmp_path, monkeypatch):
    folder, mark, before = tmp_path / "checkpoint-1", TrainerState.save_to_json, {}

    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "trainer_state.json"}

    monkeypatch.setattr(TrainerState, "save_to_json", lambda *args: before.update(files()) or mark(*args))
    build(tmp_path, max_steps=1, save_strategy="steps", save_steps=1, use_adaptive_entropy=True).train()
    assert before == files() and "entropy_ctrl_state.json" in before


def test_a_checkpoint_cut_short_is_passed_over(tmp_path, unbroken):
    build(tmp_path, **RUN, save_strategy="steps", save_steps=1).train()
    for step in (4, 5, 6, 7):
        state = tmp_path / f"checkpoint-{step}/trainer_state.json"
        state.write_bytes(state.read_bytes()[:40]) if step % 2 else state.unlink()
    with pytest.raises(ValueError, match="checkpoint-7 is not a whole checkpoint"):
        build(tmp_path, **RUN).train(str(tmp_path / "checkpoint-7"))
    assert_resumes(tmp_path, unbroken)


def test_a_reward_that_raises_leaves_a_checkpoint_and_names_the_row(tmp_path, unbroken):
    blamed = []

    def fragile(prompts, trainer_state, **columns):
        if trainer_state.global_step == 4:
            blamed.append(prompts[-1])
            if blamed[0] in prompts:
                raise ZeroDivisionError("no")
        return even_share(**columns)

    with pytest.raises(RuntimeError, match="fragile raised ZeroDivisionError") as caught:
        build(tmp_path, reward=fragile, **RUN).train()
    assert f"row {list(prompts()['prompt']).index(blamed[0]) + 1} of the data set" in str(caught.value)
    assert_resumes(tmp_path, unbroken)


def test_sft_with_dropout_resumes_from_the_middle_of_a_step(tmp_path):
    def trainer():
        config = SFTConfig(**settings(tmp_path, max_steps=6, gradient_accumulation_steps=2))
        return SFTTrainer(tiny(), config, None, exchanges(24), None, tokenizer(), peft_config=lora(lora_dropout=0.3))

    (whole := trainer()).train()
    (broken := trainer()).add_callback(Signal("on_substep_end", 4, signal.SIGTERM))
    with pytest.raises(SystemExit):
        broken.train()
    (resumed := trainer()).train(True)
    torch.testing.assert_close(adapter_weights(resumed.model), adapter_weights(whole.model), atol=1e-6, rtol=0)


def test_running_out_of_memory_names_settings(tmp_path):
    trainer = build(tmp_path)

    def full(*_):
        raise torch.OutOfMemoryError("out of memory")

    trainer._compute_loss = full
    with pytest.raises(torch.OutOfMemoryError, match="per_device_train_batch_size"):
        trainer.train()


def test_the_output_folder_records_the_run(tmp_path):
    build(tmp_path, max_steps=1, hub_token="hf_secret").train()
    text = (tmp_path / "run.json").read_text()
    record = json.loads(text)
    assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0]) and "hf_secret" not in text
    assert record["backend"]["reason"] and record["arguments"]["max_steps"] == 1


def test_memory_stays_flat_over_200_steps(tmp_path):
    held = {}

    class Count(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step in (20, 200):
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
                held[state.global_step] = len(tensors), sum(each.nbytes for each in tensors)

    options = {"max_completion_length": 2, "per_device_train_batch_size": 2, "generation_kwargs": {"min_new_tokens": 2}}
    trainer = build(tmp_path, tiny(num_hidden_layers=1), max_steps=200, logging_steps=10, **options)
    trainer.add_callback(Count())
    trainer.train()
    assert held[200][0] <= held[20][0] and held[200][1] < held[20][1] + 2048
