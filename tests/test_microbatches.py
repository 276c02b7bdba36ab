"""Rows regrouped into micro-batches, by prompt and by length."""

import random

import pytest
import torch

from trainer_ext.trainers.microbatches import regroup_by_prompt


def regrouped(rows, batch_size):
    """Take (prompt, length) pairs, and return those of each micro-batch."""
    prompts, lengths = torch.tensor(rows).T
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    batches = [
        {"prompt_ids": prompts[part, None], "completion_ids": mask[part], "completion_mask": mask[part]}
        for part in torch.arange(len(rows)).split(batch_size)
    ]
    return [
        list(zip(batch["prompt_ids"][:, 0].tolist(), batch["completion_mask"].sum(1).tolist(), strict=True))
        for batch in regroup_by_prompt(batches, 0, len(batches), 1)
    ]


def test_a_group_that_fills_two_micro_batches_is_split_evenly():
    batches = regrouped([(prompt, length) for length in (40, 30, 2, 12) for prompt in (5, 6)], 2)
    assert batches == [[(5, 40), (5, 2)], [(5, 30), (5, 12)], [(6, 40), (6, 2)], [(6, 30), (6, 12)]]


@pytest.mark.parametrize(("group", "batch_size"), [(8, 4), (6, 4), (3, 8), (8, 1), (4, 4)])
def test_every_row_is_kept_and_a_prompt_runs_as_seldom_as_in_sorted_rows(group, batch_size):
    rng = random.Random(0)
    rows = [(prompt, rng.randint(1, 99)) for prompt in range(8) for _ in range(group)]
    rng.shuffle(rows)
    batches = regrouped(rows, batch_size)
    assert {len(batch) for batch in batches} == {batch_size}
    assert sorted(row for batch in batches for row in batch) == sorted(rows)
    assert [prompt for batch in batches for prompt, _ in batch] == sorted(prompt for prompt, _ in rows)
