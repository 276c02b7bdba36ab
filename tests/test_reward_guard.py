"""A reward that fails is named with its row, and costs the run nothing."""

import asyncio
import sys

import numpy as np
import pytest
import torch
from support.runs import assert_same_weights, checkpoints, finished, grpo
from support.tiny import even_share, prompts

from trainer_ext.errors import RewardError
from trainer_ext.trainers.rewards import RewardGuard

BATCH = {"prompts": ["a", "b"], "completions": ["x", "y"]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return finished(grpo(tmp_path_factory.mktemp("run")))


def test_a_reward_that_raises_leaves_a_checkpoint_and_names_the_row(tmp_path, unbroken):
    blamed = []

    def fragile(prompts, trainer_state, **columns):
        if trainer_state.global_step == 2:
            blamed.append(prompts[-1])
            if blamed[0] in prompts:
                raise ZeroDivisionError("http://me:hunter2@judge/ said no")
        return even_share(**columns)

    with pytest.raises(RewardError, match=r"fragile raised ZeroDivisionError\('http://judge/ said") as caught:
        grpo(tmp_path, reward=fragile).train()
    assert f"row {list(prompts()['prompt']).index(blamed[0]) + 1} of the dataset" in str(caught.value)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert_same_weights(finished(grpo(tmp_path), resume=True), unbroken)


def test_a_reward_that_returns_nothing_leaves_a_checkpoint(tmp_path):
    def forgetful(trainer_state, **columns):
        return None if trainer_state.global_step == 2 else even_share(**columns)

    with pytest.raises(RewardError, match="forgetful returned None"):
        grpo(tmp_path, reward=forgetful).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_an_async_reward_that_fails_once_is_called_once_more(tmp_path, unbroken, caplog):
    sizes = []

    async def judge(log_metric, **columns):
        sizes.append(len(columns["prompts"]))
        log_metric("call", len(sizes))
        if len(sizes) == 2:
            raise ConnectionError("busy")
        return even_share(**columns)

    trainer = grpo(tmp_path, reward=judge)
    assert_same_weights(finished(trainer), unbroken)
    assert sizes == [4] * 4 and "judge raised ConnectionError('busy'), and succeeded" in caplog.text
    assert [entry["call"] for entry in trainer.state.log_history[:3]] == [1, 3, 4]


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        (1.0, "returned 1.0"),
        (torch.tensor(1.0), "returned tensor(1.)"),
        ("10", "returned '10'"),
        ({0: 1.0, 1: 0.0}, "returned {0: 1.0"),
        ([1.0], "returned 1 rewards for 2 completions"),
        ([1.0, "1"], "returned '1' on row 2 of the batch"),
        ([[1.0, 2.0], 1.0], "returned [1.0, 2.0] on row 1"),
    ],
)
def test_a_result_that_is_not_one_number_a_completion_is_named(result, fault):
    guard = RewardGuard(None)
    guard.wrap(lambda **_: result, "mine")(**BATCH)
    assert f"mine {fault}" in str(guard.error)


@pytest.mark.parametrize("result", [(True, 0), np.array([1.0, 0.0]), torch.tensor([1, 0]), iter([1.0, 0.0])])
def test_any_sequence_of_numbers_is_accepted(result):
    guard = RewardGuard(None)
    assert guard.wrap(lambda **_: result, "mine")(**BATCH) == [1.0, 0.0] and guard.error is None


def test_an_async_reward_that_exits_does_not_end_the_event_loop():
    async def quits(**_):
        sys.exit()

    guard = RewardGuard(None)
    asyncio.run(guard.wrap(quits, "quits")(**BATCH))
    assert "quits raised SystemExit" in str(guard.error)
