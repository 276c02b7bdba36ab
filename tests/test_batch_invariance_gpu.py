"""With `batch_invariant`, the rollout and the update agree bit for bit, and runs repeat."""

import shutil

import pytest
import torch
from datasets import Dataset
from mismatch import MODES, random_prompts, roll_out, score
from peft import LoraConfig
from real_step import word_tokenizer
from support.invariance import VOCAB_SIZE, WIDTHS, hopper, invariant_model, wide  # noqa: F401
from support.rollouts import limit_blocks
from support.runs import EVERY_STEP, fail, finished
from support.tiny import even_share, logged, settings, words

import trainer_ext
from trainer_ext import generate
from trainer_ext.rollout.engine import EngineStats
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.scheduler import Scheduler
from trainer_ext.rollout.sequence import SamplingParams, Sequence
from trainer_ext.rollout.session import KVCache

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

CASES = [
    *((family, "bf16") for family in WIDTHS),
    *(("qwen3_moe", mode) for mode in ("fp8", "fp8-activations", "nvfp4", "mxfp4")),
    ("gpt_oss", "mxfp4"),
    ("gemma4_text", "fp8"),
    ("gemma4_text", "nvfp4"),
]


def prompts_of(*lengths):
    return [ids[:n] for ids, n in zip(random_prompts(len(lengths), max(lengths), VOCAB_SIZE), lengths, strict=True)]


def assert_update_agrees(model, rows):
    """Score the rows together and the last alone, with gradients, with and without routing replay."""
    for batch, replay in ((rows, False), (rows, True), (rows[-1:], False)):
        gaps, routing = score(model, batch, replay)
        assert gaps.count_nonzero() == 0, f"{gaps.count_nonzero()} of {len(gaps)} differ, by up to {gaps.abs().max()}"
        assert routing is None or routing.flips == 0


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_the_update_has_the_log_probs_of_the_rollout(family, mode):
    model = invariant_model(family, **MODES[mode][0])
    assert_update_agrees(model, roll_out(model, prompts_of(1, 30, 700, 250), group=4, length=40))


def test_without_the_mode_it_has_not():
    model = invariant_model(batch_invariant=False)
    gaps, _ = score(model, roll_out(model, prompts_of(1, 30, 700, 250), group=4, length=40), replay=True)
    assert gaps.count_nonzero() > len(gaps) / 2


def test_completions_of_4096_tokens_agree():
    model = invariant_model()
    rows = roll_out(model, prompts_of(300), group=2, length=4096)
    assert [len(row.output_ids) for row in rows] == [4096, 4096]
    assert_update_agrees(model, rows)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_preemption_changes_no_bit(monkeypatch, family):
    model = invariant_model(family)
    unhindered = roll_out(model, prompts_of(40, 70), group=4, length=100)
    preempt = Scheduler.preempt
    preemptions = []
    monkeypatch.setattr(Scheduler, "preempt", lambda scheduler: preemptions.append(preempt(scheduler)))
    limit_blocks(monkeypatch, 30)
    rows = roll_out(model, prompts_of(40, 70), group=4, length=100)
    assert preemptions
    assert [(row.output_ids, row.logprobs) for row in rows] == [(row.output_ids, row.logprobs) for row in unhindered]
    assert_update_agrees(model, rows)


@pytest.mark.parametrize("num_new", [5, 400], ids=["piggybacked", "prefilled"])
def test_a_prefix_cache_hit_changes_no_bit(num_new):
    model = invariant_model()
    cache = KVCache()
    first = [Sequence(tuple(prompt), 0, 30) for prompt in prompts_of(100, 333)]
    complete(model, first, SamplingParams(), record_routes=True, cache=cache)
    hit, fresh = ([Sequence((*row.token_ids, *prompts_of(num_new)[0]), 1, 20) for row in first] for _ in range(2))
    stats = EngineStats()
    complete(model, hit, SamplingParams(), record_routes=True, cache=cache, stats=stats)
    complete(model, fresh, SamplingParams(), record_routes=True)
    assert stats.cached_tokens > 450
    assert [(row.output_ids, row.logprobs) for row in hit] == [(row.output_ids, row.logprobs) for row in fresh]
    assert_update_agrees(model, hit)


def test_a_prompt_gets_the_same_alone_as_among_511_others():
    model = invariant_model()
    prompts = prompts_of(*(2 + index % 37 for index in range(512)))
    options = {"max_new_tokens": 12, "do_sample": True, "top_k": 0, "top_p": 0.9, "temperature": 0.7, "seed": 3}
    together = generate(model, prompts, **options)
    for index in (0, 200, 511):
        alone = generate(model, [prompts[index]], **options)
        assert alone.completion_ids == [together.completion_ids[index]]
        assert alone.logprobs == [together.logprobs[index]]


def trainer_of(method, folder, *callbacks, family="qwen3_moe", **changes):
    prompts = list(map(words, random_prompts(40, 150, VOCAB_SIZE - 2)))
    columns = {
        "GRPO": {"prompt": prompts},
        "RLOO": {"prompt": prompts},
        "SFT": {"text": prompts},
        "DPO": {"prompt": prompts, "chosen": prompts[::-1], "rejected": prompts[1:] + prompts[:1]},
        "KTO": {"prompt": prompts, "completion": prompts[::-1], "label": [True, False] * 20},
    }
    options = {"batch_invariant": True, "bf16": True, "learning_rate": 1e-3, "gradient_accumulation_steps": 2}
    given = {}
    if method in ("GRPO", "RLOO"):
        options |= {"num_generations": 4, "max_completion_length": 24, "temperature": 0.8}
        given["reward_funcs"] = even_share
    return getattr(trainer_ext, f"{method}Trainer")(
        model=wide(family),
        args=getattr(trainer_ext, f"{method}Config")(**settings(folder, **options | changes)),
        train_dataset=Dataset.from_dict(columns[method]),
        processing_class=word_tokenizer(VOCAB_SIZE),
        callbacks=list(callbacks),
        peft_config=LoraConfig(r=16),
        **given,
    )


def assert_same_bits(ours, theirs):
    assert all(weight.any() for weight in ours.values())
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def test_ten_grpo_steps_repeat_and_resume_bit_for_bit(tmp_path):
    options = {"max_steps": 10, "routing_replay": False}
    first = trainer_of("GRPO", tmp_path / "first", **options)
    weights = finished(first)
    assert logged(first, "mismatch/max_logprob_gap") == [0] * 10
    assert logged(first, "mismatch/routing_flips") == [0] * 10
    assert_same_bits(finished(trainer_of("GRPO", tmp_path / "second", **options)), weights)

    options |= {**EVERY_STEP, "save_steps": 4}
    with pytest.raises(ZeroDivisionError):
        finished(trainer_of("GRPO", tmp_path / "stopped", fail("on_substep_end", 5, ZeroDivisionError()), **options))
    shutil.rmtree(tmp_path / "stopped" / "checkpoint-5")  # A run that is killed saves nothing as it ends.
    resumed = trainer_of("GRPO", tmp_path / "stopped", **options)
    assert_same_bits(finished(resumed, True), weights)


@pytest.mark.parametrize(
    ("method", "family"),
    [
        *((method, "qwen3_moe") for method in ("SFT", "DPO", "KTO", "RLOO")),
        *(("GRPO", family) for family in ("gpt_oss", "gemma4_text", "glm4_moe_lite", "qwen3_5_moe_text", "nemotron_h")),
    ],
)
def test_other_runs_repeat_bit_for_bit(tmp_path, method, family):
    first = trainer_of(method, tmp_path / "first", family=family, max_steps=2)
    weights = finished(first)
    assert_same_bits(finished(trainer_of(method, tmp_path / "second", family=family, max_steps=2)), weights)
    assert not any(logged(first, "mismatch/max_logprob_gap"))
