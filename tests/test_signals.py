"""Signal handling neither changes nor depends on what the user's code does."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch
from support.runs import At, checkpoints, default_signals, grpo, one_layer, send, sft  # noqa: F401
from support.tiny import DEVICE, even_share, exchanges, saved

from trainer_ext import SFTTrainer
from trainer_ext.cli.main import main
from trainer_ext.trainers.checkpointing.signals import StopSignals

pytestmark = [pytest.mark.usefixtures("default_signals"), pytest.mark.filterwarnings("ignore:.*fork")]


def spin():
    """Never returns to the interpreter, where a Python handler would run."""
    sum(range(10**13))


@pytest.mark.parametrize("delay", [0, 0.1])
def test_a_forked_child_can_be_terminated(delay):
    signals = StopSignals()
    with signals.deferred(), signals.interruptible():
        child = multiprocessing.get_context("fork").Process(target=spin)
        child.start()
        time.sleep(delay)
        child.terminate()
        child.join(20)
        status = child.exitcode
        child.kill()
    assert status == -signal.SIGTERM


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a forked child cannot use the GPU")
def test_a_forked_child_that_exits_writes_no_checkpoint(tmp_path):
    parent = os.getpid()

    def fork():
        child = os.fork()
        if not child:
            sys.exit()
        os.waitpid(child, 0)

    try:
        sft(tmp_path, At("on_step_begin", 1, fork), max_steps=2).train()
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert not checkpoints(tmp_path)


def test_a_stop_that_a_reward_swallows_still_stops_before_its_step_is_applied(tmp_path):
    def greedy(trainer_state, **columns):
        if trainer_state.global_step == 1:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
        return even_share(**columns)

    with pytest.raises(SystemExit, match="143"):
        grpo(tmp_path, reward=greedy).train()
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_a_handler_that_is_reset_to_the_default_is_taken_back(tmp_path):
    reset = At("on_step_begin", 0, lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    with pytest.raises(KeyboardInterrupt):
        sft(tmp_path, reset, send("on_optimizer_step", 1, signal.SIGINT)).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_the_users_handlers_stay_in_charge_during_and_after_a_run(tmp_path):
    received = []

    def note(number, _):
        received.append(number)

    signal.signal(signal.SIGTERM, note)
    install = At("on_step_begin", 0, lambda: signal.signal(signal.SIGHUP, note))
    trainer = sft(tmp_path, install, send("on_optimizer_step", 1), send("on_step_begin", 2, signal.SIGHUP))
    assert trainer.train().global_step == 3
    assert received == [signal.SIGTERM, signal.SIGHUP]
    assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGHUP) is note


def test_a_users_handler_that_exits_waits_for_the_optimizer(tmp_path):
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    with pytest.raises(SystemExit, match="3"):
        sft(tmp_path, send("on_optimizer_step", 1, signal.SIGUSR1)).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_a_reward_can_use_an_alarm(tmp_path):
    def time_out(*_):
        raise TimeoutError

    def limited(completions, **_):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(20)
        except TimeoutError:
            return [1.0] * len(completions)
        return [0.0] * len(completions)

    before = signal.signal(signal.SIGALRM, time_out)
    try:
        trainer = grpo(tmp_path, reward=limited, max_steps=2)
        trainer.train()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert [entry["reward"] for entry in trainer.state.log_history[:2]] == [1, 1]


def test_a_signal_that_also_kills_the_loaders_workers_saves(tmp_path):
    earlier = set(multiprocessing.active_children())

    def stop_all():
        [worker] = set(multiprocessing.active_children()) - earlier
        os.kill(os.getpid(), signal.SIGTERM)
        worker.kill()
        worker.join()

    options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    with pytest.raises(SystemExit, match="143"):
        sft(tmp_path, At("on_optimizer_step", 1, stop_all), rows=exchanges(40), **options).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_the_command_finishes_its_final_save(tmp_path, monkeypatch):
    save = SFTTrainer.save_model

    def stopped_just_before(*args, **kwargs):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
        save(*args, **kwargs)

    monkeypatch.setattr(SFTTrainer, "save_model", stopped_just_before)
    monkeypatch.chdir(tmp_path)
    saved("base", one_layer())
    exchanges().to_json("rows.jsonl")
    words = "sft --model_name_or_path base --dataset_name rows.jsonl --use_peft --max_steps 1 --save_strategy no"
    with pytest.raises(SystemExit, match="143"):
        main([*words.split(), "--output_dir", "run"])
    assert (tmp_path / "run/adapter_model.safetensors").exists()


def test_a_stop_inside_a_router_leaves_nothing_behind_for_the_next_run(tmp_path):
    trainer = grpo(tmp_path, model=one_layer("gpt_oss"), max_steps=1)
    router = trainer.model.get_base_model().model.layers[0].mlp.router
    hook = router.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    hook.remove()
    assert not torch.overrides.has_torch_function((torch.zeros(1),))
