"""A run that is stopped at any moment resumes, and ends as if it had not been."""

import gc
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from datasets import Dataset
from support.runs import (
    EVERY_STEP,
    At,
    assert_same_weights,
    checkpoints,
    default_signals,  # noqa: F401
    fail,
    finished,
    grpo,
    one_layer,
    send,
    sft,
    trained_weights,
)
from support.tiny import exchanges, logged, lora, prompts, saved
from transformers import TrainerCallback, TrainerState

from trainer_ext.errors import InputError
from trainer_ext.trainers.checkpointing import checkpointer
from trainer_ext.trainers.checkpointing.checkpoint_files import find_defect

pytestmark = pytest.mark.usefixtures("default_signals")

RUN = {"max_steps": 7, "num_iterations": 2, "steps_per_generation": 2, "per_device_train_batch_size": 6}


def with_dropout():
    return lora(lora_dropout=0.3)


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, finished(grpo(folder, **RUN, **EVERY_STEP))


@pytest.fixture
def unbroken(whole_run):
    return whole_run[1]


def assert_resumes(folder, unbroken):
    trainer = grpo(folder, **RUN)
    assert_same_weights(finished(trainer, resume=True), unbroken)
    assert max(logged(trainer, "mismatch/kl")) < 1e-8


@pytest.mark.parametrize(
    ("event", "step", "number", "saved_step"),
    [
        ("on_step_begin", 3, signal.SIGTERM, 3),
        ("on_optimizer_step", 1, signal.SIGINT, 2),
        ("on_pre_optimizer_step", 3, signal.SIGHUP, 4),
        ("on_log", 5, signal.SIGINT, 5),
        ("on_train_end", 7, signal.SIGTERM, 7),
    ],
)
def test_a_signal_first_saves_the_last_whole_step(tmp_path, unbroken, event, step, number, saved_step):
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        grpo(tmp_path, send(event, step, number), **RUN).train()
    assert checkpoints(tmp_path) == [f"checkpoint-{saved_step}"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes(tmp_path, unbroken)


@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_step_end"])
def test_any_error_first_saves_the_last_whole_step_and_the_same_trainer_goes_on(tmp_path, unbroken, event):
    failure = fail(event, 4, KeyError("mine"))
    trainer = grpo(tmp_path, failure, **RUN)
    with pytest.raises(KeyError, match="mine"):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    trainer.remove_callback(failure)
    assert_same_weights(finished(trainer, resume=True), unbroken)


def test_weights_that_are_ahead_of_the_step_count_are_not_saved(tmp_path):
    with pytest.raises(KeyError):
        sft(tmp_path, fail("on_optimizer_step", 1, KeyError())).train()
    assert not checkpoints(tmp_path)


def test_an_empty_prompt_in_a_stream_leaves_a_checkpoint(tmp_path):
    rows = Dataset.from_dict({"prompt": ["w5 w6"] * 4 + [""] * 2}).to_iterable_dataset()
    with pytest.raises(InputError):
        grpo(tmp_path, rows=rows, shuffle_dataset=False).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_running_out_of_memory_names_settings_and_the_run_goes_on_in_smaller_micro_batches(tmp_path):
    full = fail("on_step_begin", 2, torch.OutOfMemoryError("out of memory"))
    options = {"max_steps": 4, "optim": "sgd", "router_aux_loss_coef": 0.0}
    with pytest.raises(torch.OutOfMemoryError, match="per_device_train_batch_size"):
        sft(tmp_path, full, **options).train()
    halved = sft(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, **options)
    assert_same_weights(finished(halved, resume=True), finished(sft(tmp_path / "whole", **options)))


def test_a_stop_does_not_write_a_whole_checkpoint_again(tmp_path):
    written = []
    note = At("on_save", 2, lambda: written.append((tmp_path / "checkpoint-2/optimizer.pt").stat()))
    with pytest.raises(SystemExit):
        sft(tmp_path, note, send("on_step_begin", 2), save_strategy="steps", save_steps=2).train()
    assert (tmp_path / "checkpoint-2/optimizer.pt").stat().st_mtime_ns == written[0].st_mtime_ns


def test_a_checkpoint_is_marked_whole_after_all_its_other_files(tmp_path, monkeypatch):
    folder = tmp_path / "checkpoint-1"
    mark = TrainerState.save_to_json
    before = {}

    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "trainer_state.json"}

    monkeypatch.setattr(TrainerState, "save_to_json", lambda *args: before.update(files()) or mark(*args))
    grpo(tmp_path, max_steps=1, **EVERY_STEP, use_adaptive_entropy=True).train()
    assert before == files() and "entropy_ctrl_state.json" in before


def test_a_damaged_checkpoint_is_passed_over(tmp_path, whole_run, caplog):
    folder, unbroken = whole_run
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "checkpoint-7/trainer_state.json", 40)
    os.truncate(tmp_path / "checkpoint-6/optimizer.pt", 9000)
    os.truncate(tmp_path / "checkpoint-5/adapter_model.safetensors", 9000)
    os.truncate(tmp_path / "checkpoint-4/rollouts_0_of_1.pt", 100)
    (tmp_path / "checkpoint-3/optimizer.pt").unlink()
    (tmp_path / "checkpoint-2/rng_state.pth").unlink()
    trainer = grpo(tmp_path, **RUN)
    names = ["rng_state.pth", "optimizer.pt", "rollouts_0_of_1.pt", "adapter_model", "optimizer.pt", "trainer_state"]
    for step, name in enumerate(names, 2):
        with pytest.raises(InputError, match=f"checkpoint-{step} is not a whole checkpoint: its {name}"):
            trainer.train(str(tmp_path / f"checkpoint-{step}"))
    assert_same_weights(finished(trainer, resume=True), unbroken)
    assert "optimizer.pt is missing or cut short. The run resumes from checkpoint-1" in caplog.text


def test_sft_with_dropout_resumes_from_the_middle_of_a_step(tmp_path):
    options = {"adapter": with_dropout, "rows": exchanges(24), "max_steps": 6, "gradient_accumulation_steps": 2}
    unbroken = finished(sft(tmp_path, **options))
    with pytest.raises(SystemExit):
        sft(tmp_path, send("on_substep_end", 4), **options).train()
    assert_same_weights(finished(sft(tmp_path, **options), resume=True), unbroken)


@pytest.mark.parametrize(
    ("make", "rows", "options", "steps"),
    [
        (grpo, prompts(6), {}, [4, 6]),
        (grpo, prompts(6).to_iterable_dataset(), {}, [3, 4]),
        (sft, exchanges(10).to_iterable_dataset(), {"gradient_accumulation_steps": 2}, [2, 5]),
        (sft, exchanges(12), {"train_sampling_strategy": "group_by_length"}, [4]),
    ],
    ids=["grpo", "grpo-stream", "sft-stream", "sft-by-length"],
)
def test_a_later_pass_over_the_data_resumes_in_its_own_order(tmp_path, make, rows, options, steps):
    options = {"rows": rows, "max_steps": 7, "adapter": with_dropout, **options}
    unbroken = finished(make(tmp_path, **options, **EVERY_STEP))
    for step in steps:
        assert_same_weights(finished(make(tmp_path, **options), resume=str(tmp_path / f"checkpoint-{step}")), unbroken)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_moe", torch.bfloat16), ("mixtral", torch.float32)])
def test_without_lora_the_experts_are_resumed_and_loaded_from_the_best_checkpoint(tmp_path, family, dtype):
    base = saved(tmp_path / "base", one_layer(family, dtype=dtype))
    options = {"model": base, "adapter": None, "held_out": exchanges(4), **EVERY_STEP}
    by_step = {}
    whole = sft(tmp_path / "run", At("on_step_end", 1, lambda: by_step.update(trained_weights(whole))), **options)
    unbroken = finished(whole)
    first = str(tmp_path / "run/checkpoint-1")
    assert_same_weights(finished(sft(tmp_path / "again", **options | {"model": first}), resume=first), unbroken)
    # The loss falls, so the greatest is the first step's.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    assert_same_weights(finished(sft(tmp_path / "best", eval_strategy="steps", **best, **options)), by_step)


def test_a_synced_reference_model_is_resumed(tmp_path):
    options = {"model": saved(tmp_path / "base", one_layer()), "adapter": None, "beta": 1.0, "optim": "sgd"}
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.3}
    unbroken = finished(grpo(tmp_path, **options, **EVERY_STEP))
    assert_same_weights(finished(grpo(tmp_path, **options), resume=str(tmp_path / "checkpoint-2")), unbroken)


def test_an_evaluation_that_was_stopped_is_run_by_the_resume(tmp_path):
    options = {"adapter": with_dropout, "held_out": exchanges(4), "eval_strategy": "steps", "eval_steps": 2}
    options |= {"max_steps": 4, "lr_scheduler_type": "constant"}
    whole = sft(tmp_path / "whole", **options)
    unbroken = finished(whole)
    for step, resume in ((2, None), (4, True)):
        with pytest.raises(SystemExit):
            sft(tmp_path, send("on_prediction_step", step), **options).train(resume)
    resumed = sft(tmp_path, **options)
    assert_same_weights(finished(resumed, resume=True), unbroken)
    assert logged(resumed, "eval_loss") == pytest.approx(logged(whole, "eval_loss"))
    assert resumed.state.global_step == 4


def test_a_resume_with_more_steps_learns_in_its_first_one(tmp_path):
    before = finished(sft(tmp_path, max_steps=2, **EVERY_STEP))
    longer = sft(tmp_path, max_steps=3)
    after = finished(longer, resume=True)
    assert logged(longer, "learning_rate")[-1] == pytest.approx(1e-2 / 3)
    assert all(not torch.equal(before[name], after[name]) for name in before)


def test_a_recent_checkpoint_is_kept_beside_the_scheduled_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_CHECKPOINT_AGE_SECONDS", 0)
    seen = []

    class Look(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.append([int(name.removeprefix("checkpoint-")) for name in checkpoints(tmp_path)])

    sft(tmp_path, Look(), max_steps=8, save_strategy="steps", save_steps=3, save_total_limit=2).train()
    assert seen == [[], [1], [2], [3], [3, 4], [3, 5], [3, 6], [3, 6, 7]]
    assert checkpoints(tmp_path) == ["checkpoint-6", "checkpoint-8"]
    sft(tmp_path / "off", save_strategy="no").train()
    assert not checkpoints(tmp_path / "off")


def test_a_kill_during_a_save_finds_the_recent_checkpoint_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_CHECKPOINT_AGE_SECONDS", 0)
    run = tmp_path / "run"
    mark = TrainerState.save_to_json

    def copy_as_if_killed(state, path):
        if state.global_step == 2:
            shutil.copytree(run, tmp_path / "killed")
        mark(state, path)

    options = {"save_strategy": "steps", "save_only_model": True}
    with monkeypatch.context() as patch:
        patch.setattr(TrainerState, "save_to_json", copy_as_if_killed)
        unbroken = finished(sft(run, **options))
    assert_same_weights(finished(sft(tmp_path / "killed", **options), resume=True), unbroken)
    assert checkpoints(tmp_path / "killed") == ["checkpoint-3"]


@contextmanager
def file_size_limit():
    """Yield a function that makes the system refuse to write files beyond a size, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "optimizer.pt"])
def test_a_full_disk_gives_one_message_and_leaves_the_earlier_checkpoint(tmp_path, capsys, name):
    # With capsys, what the run prints goes to memory and not to a file.
    with file_size_limit() as limit, pytest.raises(InputError, match=r"checkpoint-2 could not be written.*disk full"):
        fill = At("on_step_end", 2, lambda: limit((tmp_path / "checkpoint-1" / name).stat().st_size - 2000))
        sft(tmp_path, fill, **EVERY_STEP, save_total_limit=1).train()
    assert checkpoints(tmp_path) == ["checkpoint-1"] and find_defect(tmp_path / "checkpoint-1") is None


def test_the_output_folder_records_the_run(whole_run):
    record = json.loads((whole_run[0] / "run.json").read_text())
    assert record["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert record["backend"]["reason"] and record["arguments"]["max_steps"] == 7


def test_memory_stays_flat_over_200_steps(tmp_path):
    held = {}

    class Count(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step in (20, 200):
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
                held[state.global_step] = len(tensors), sum(each.nbytes for each in tensors)

    options = {"max_completion_length": 2, "per_device_train_batch_size": 2, "generation_kwargs": {"min_new_tokens": 2}}
    grpo(tmp_path, Count(), max_steps=200, logging_steps=10, activation_checkpointing=True, **options).train()
    assert held[200][0] <= held[20][0] and held[200][1] < held[20][1] + 2048
