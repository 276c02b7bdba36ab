"""Where a step's time goes, steps that are not finite, and what a trainer leaves behind."""

import math
import time
from types import SimpleNamespace

import pytest
from support.runs import EVERY_STEP, At, checkpoints, fail, grpo, sft
from support.tiny import even_share, logged, prompts

from trainer_ext.errors import InputError
from trainer_ext.log import log_once
from trainer_ext.rollout import session
from trainer_ext.trainers import step_metrics


def poison(trainer):
    weight = next(weight for weight in trainer.model.parameters() if weight.requires_grad)
    weight.register_hook(lambda gradient: gradient * math.nan)


def test_a_slow_reward_is_not_counted_in_the_update(tmp_path, monkeypatch):
    waits = []

    def slow(**columns):
        waits.append(10_000)
        return even_share(**columns)

    monkeypatch.setattr(step_metrics, "time", SimpleNamespace(perf_counter=lambda: time.perf_counter() + sum(waits)))
    trainer = grpo(tmp_path, reward=slow, max_steps=1)
    trainer.train()
    assert logged(trainer, "rewards/seconds")[0] >= 10_000 > logged(trainer, "update/seconds")[0] > 0


def test_ten_steps_in_a_row_that_are_not_finite_stop_the_run_and_keep_its_good_steps(tmp_path):
    trainer = sft(tmp_path, At("on_step_begin", 2, lambda: poison(trainer)), max_steps=20)
    with pytest.raises(InputError, match="not finite in 10 steps in a row"):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-11"]


def test_a_run_that_applied_no_step_fails_and_so_does_its_resume(tmp_path):
    trainer = sft(tmp_path, max_steps=2, **EVERY_STEP)
    poison(trainer)
    for resume in (None, True):
        with pytest.raises(InputError, match="Nothing was trained"):
            trainer.train(resume)


def test_the_decode_graphs_are_freed_however_a_call_ends(tmp_path):
    failure = fail("on_step_end", 1, KeyError())
    alive = []
    look = At("on_evaluate", 1, lambda: alive.append(base in session._states))
    trainer = grpo(tmp_path, failure, look, held_out=prompts(2), max_steps=1, eval_strategy="steps")
    base = trainer.model.get_base_model()
    with pytest.raises(KeyError):
        trainer.train()
    assert base not in session._states
    trainer.remove_callback(failure)
    trainer.train()
    assert base not in session._states
    trainer.evaluate()
    # An evaluation within a run keeps them for the next step.
    assert alive == [True, False]


def test_each_trainer_gets_its_warnings(tmp_path, caplog):
    for _ in range(2):
        sft(tmp_path)
        log_once("Mind the gap.")
        log_once("Mind the gap.")
    assert caplog.text.count("Mind the gap.") == 2
