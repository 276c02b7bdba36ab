"""The engine: adding, stepping and aborting, preemption, and the prefix cache across turns."""

import pytest
from support.rollouts import (
    assert_same_sequences,
    count_prefills,
    count_tokens,
    limit_blocks,
    run_ahead_eagerly,
    runner_of,
)
from support.tiny import lora, pair, stock_greedy, tiny, token_lists

from trainer_ext import generate, load_model
from trainer_ext.platforms import decode_ops, ops
from trainer_ext.rollout import engine, model_runner, scheduler, session
from trainer_ext.rollout.backend import EngineBackend
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.sequence import SamplingParams, Sequence


def test_sequences_that_join_or_are_aborted_midway_change_no_other():
    model = load_model(tiny(), lora())
    alone, together = ([Sequence(tuple(ids), 7, 30) for ids in token_lists(20, 3, 40)] for _ in range(2))
    for sequence in alone:
        complete(model, [sequence], SamplingParams(), record_routes=True)
    first, aborted, late = together
    never_started = Sequence((5, 6), 0, 9)
    with session.open_engine(model, SamplingParams(), record_routes=True) as running:
        running.add(first)
        running.add(aborted)
        finished = [sequence for _ in range(3) for sequence in running.step()]
        running.add(never_started)
        for sequence in (aborted, never_started):
            running.abort(sequence)
        running.add(late)
        while running.has_unfinished():
            finished += running.step()
        assert not running.blocks.ref_counts
    assert finished == [first, late]
    assert_same_sequences(finished, alone[::2])
    assert aborted.finish_reason == "abort" and not never_started.output_ids
    assert 0 < len(aborted.output_ids) < 30 and aborted.output_ids == alone[1].output_ids[: len(aborted.output_ids)]


@pytest.mark.parametrize("ahead", [False, True])
def test_preemption_and_running_ahead_of_the_host_change_nothing(ahead, monkeypatch):
    """Sequences stop, reach their limits, are preempted and enter while steps are unread."""
    model = load_model(tiny(), lora())
    params = SamplingParams(repetition_penalty=1.5, stop_token_ids=(3,))
    roomy, tight = (
        [Sequence(tuple(ids), seed, 75 - 7 * seed) for seed, ids in enumerate(token_lists(70, 5, 1) * 3)]
        for _ in range(2)
    )
    complete(model, roomy, params, record_routes=True)
    assert {sequence.finish_reason for sequence in roomy} == {"stop", "length"}

    preemptions = []
    preempt = scheduler.Scheduler.preempt
    monkeypatch.setattr(scheduler.Scheduler, "preempt", lambda self: preemptions.append(preempt(self)))
    monkeypatch.setattr(scheduler, "LOOKAHEAD", 8)
    monkeypatch.setattr(session, "_max_num_seqs", lambda *_: 5)
    limit_blocks(monkeypatch, 12)
    run_ahead_eagerly(monkeypatch, ahead)
    session.release_cuda_graphs(model)
    complete(model, tight, params, record_routes=True)
    assert preemptions
    assert_same_sequences(tight, roomy)


def test_a_backend_sums_its_engines_stats_over_a_generation_batch():
    backend = EngineBackend(load_model(tiny(num_hidden_layers=1)), SamplingParams(), "auto", False, False, lambda: None)
    prompt = tuple(token_lists(21)[0])
    for _ in range(2):
        with backend.generation_batch(list):
            backend.complete([Sequence(prompt, 0, length) for length in (1, 2, 3)])
            with backend.open_engine() as running:
                running.add(Sequence(prompt, 0, 1))
                running.step()
        assert (backend.stats.mean_batch_size, backend.stats.prefix_cache_hit_rate) == (7 / 4, 2 / 4)


def test_the_experts_skip_the_rows_that_pad_a_batch(monkeypatch):
    ours, stock = pair()
    prompts = token_lists(4, 5, 6)
    outputs = []
    module, name = (decode_ops, "moe") if ops.uses_triton(ours.device) else (ops, "fused_moe")
    experts = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: outputs.append(experts(*arguments)) or outputs[-1])
    run_ahead_eagerly(monkeypatch)
    assert generate(ours, prompts, max_new_tokens=6).completion_ids == [stock_greedy(stock, ids, 6) for ids in prompts]
    assert decode_ops.finished(outputs[-1]).any(1).tolist() == [True, True, True, False]


def second_turn(model, cache):
    """Its sequences, and the tokens of its first forward."""
    params = SamplingParams(stop_token_ids=tuple(range(1, 9)))
    first = [Sequence(tuple(ids), seed, 30) for seed, ids in enumerate(token_lists(21, 4) * 3)]
    complete(model, first, params, record_routes=True, cache=cache)
    results = token_lists(1, 40, 9, 17)
    second = [Sequence((*each.token_ids, *result), 9, 12) for each, result in zip(first[1:], results, strict=False)]
    second.append(Sequence((7, 8, 9), 3, 12))
    counts = count_tokens(model)
    complete(model, second, params, record_routes=True, cache=cache)
    return second, counts[0]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_later_turn_hits_the_earlier_one_and_gets_its_routes(family):
    model = load_model(tiny(family), lora(target_modules=["o_proj"]))
    fresh, all_tokens = second_turn(model, None)
    cached, new_tokens = second_turn(model, session.KVCache())
    assert_same_sequences(cached, fresh)
    assert new_tokens == 1 + 40 + 9 + 17 + 2 < all_tokens - 40


def test_a_later_turn_is_right_when_the_cache_has_to_evict(monkeypatch):
    model = load_model(tiny(), lora())
    fresh, _ = second_turn(model, None)
    limit_blocks(monkeypatch, 8)
    assert_same_sequences(second_turn(model, session.KVCache())[0], fresh)


def test_a_failed_rollout_leaves_no_unfilled_block_in_the_cache():
    model = load_model(tiny(), lora())
    cache = session.KVCache()
    failed, again, fresh = ([Sequence(tuple(token_lists(40)[0]), 0, 5)] for _ in range(3))
    complete(model, fresh, SamplingParams(), record_routes=True)
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        complete(model, failed, SamplingParams(), record_routes=True, cache=cache)
    complete(model, again, SamplingParams(), record_routes=True, cache=cache)
    assert_same_sequences(again, fresh)


def test_sequences_with_a_common_prefix_decode_as_a_cascade(monkeypatch):
    model = load_model(tiny(num_hidden_layers=1))
    system, other, *questions = token_lists(100, 70, 5, 6)
    groups = []
    launch = model_runner.ModelRunner.launch

    def noted(runner, *args):
        groups.append((runner.batch.cascade_groups[:2].tolist(), runner.batch.prefix_lens[:6].tolist()))
        return launch(runner, *args)

    monkeypatch.setattr(model_runner.ModelRunner, "launch", noted)
    generate(model, [other, system + questions[0], other, system + questions[1], other, [5]], max_new_tokens=2)
    assert groups[0] == ([[0, 3], [3, 2]], [69, 69, 69, 96, 96, 0])
    assert not runner_of(model).batch.sequences

    # Siblings that are prefilled again stay one group, though two of them also share their first output tokens.
    groups.clear()
    prompt = tuple(other)
    paused = [Sequence(prompt, 0, 31, [token] * 30, [0.0] * 30) for token in (7, 7, 8)]
    complete(model, paused, SamplingParams())
    assert groups[0][0][0] == [0, 3] and groups[0][1][:3] == [69] * 3


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "llama"])
def test_piggybacked_prefills_give_what_a_prefill_forward_gives(family, monkeypatch):
    """Later turns join running ones: cut over several steps, equal to each other, aborted, and beside a new prompt."""
    model = load_model(tiny(family))
    params = SamplingParams(repetition_penalty=1.3)
    if not ops.has_graphs(model.device):
        run_ahead_eagerly(monkeypatch)
    prefills = count_prefills(monkeypatch)

    def run(max_tokens):
        monkeypatch.setattr(engine, "MAX_PIGGYBACK_TOKENS", max_tokens)
        firsts = [Sequence(tuple(ids), seed, 3 + seed) for seed, ids in enumerate(token_lists(70, 78, 5, 9))]
        long = Sequence((7, 8, 9), 9, 40)
        with session.open_engine(model, params, record_routes=True, cache=session.KVCache()) as running:
            for sequence in (*firsts, long):
                running.add(sequence)
            while not all(each.finish_reason for each in firsts):
                running.step()
            later = [
                Sequence((*first.token_ids, *result), 5, 6, routes=list(first.routes))
                for first, result in zip(firsts, token_lists(30, 1, 11, 20), strict=True)
            ]
            twin = Sequence((*later[0].prompt_ids, 6, 7), 6, 6, routes=list(firsts[0].routes))
            new = Sequence((*later[3].prompt_ids, *range(5, 95)), 7, 3)
            for added in (later[:3], [twin], later[3:], [new]):
                for sequence in added:
                    running.add(sequence)
                running.step()
                if later[3] in added:
                    running.abort(later[3])
            while running.has_unfinished():
                running.step()
            assert not running.blocks.ref_counts
        return [*later[:3], twin, new, long]

    expected = run(0)
    assert len(prefills) == 5
    prefills.clear()
    actual = run(16)
    assert len(prefills) <= 3
    if family == "llama":
        assert [each.output_ids for each in actual] == [each.output_ids for each in expected]
    else:
        assert_same_sequences(actual, expected)
