"""The engine on models with recurrent layers: their states under prefill, preemption and the prefix cache."""

import pytest
import torch
from support.rollouts import (
    POOL_SHARE,
    assert_same_sequences,
    count_prefills,
    limit_memory,
    run_ahead_eagerly,
    runner_of,
)
from support.tiny import forward_logprobs, lora, pair, stock_greedy, tiny, token_lists

from trainer_ext import generate, load_model
from trainer_ext.layers.recurrent.op import recurrent_ops
from trainer_ext.layers.recurrent.slots import SlotLayout
from trainer_ext.rollout import scheduler, session
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.sequence import SamplingParams, Sequence

DELTA_NET = "qwen3_5_moe_text"
# One family for each kind of recurrence. The slow tests take all.
HYBRIDS = [DELTA_NET, "nemotron_h", "lfm2_moe"]
HYBRIDS += [
    pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3_next", "granitemoehybrid", "qwen4_moe_text")
]
STOPS = SamplingParams(stop_token_ids=tuple(range(1, 13)))


def default_lora():
    return lora(target_modules=None, target_parameters=None)


def assert_stock_logprobs(stock, sequences):
    for each in sequences:
        assert each.logprobs == pytest.approx(
            forward_logprobs(stock, each.prompt_ids, each.output_ids).tolist(), abs=2e-4
        )


@pytest.mark.parametrize("family", HYBRIDS)
def test_groups_under_a_system_prompt_equal_stock_and_each_token_is_prefilled_once(family, monkeypatch):
    ours, stock = pair(tiny(family), default_lora())
    system, *questions = token_lists(70, 1, 9, 30)
    prompts = [[*system, 5 + index, *question] for index, question in enumerate(questions)] + [[7], [8, 9]]
    counts = count_prefills(monkeypatch)
    monkeypatch.setattr(session, "MAX_PREFILL_TOKENS", 33)
    out = generate(ours, prompts, max_new_tokens=5, num_return_sequences=3)
    assert out.completion_ids == [ids for prompt in prompts for ids in [stock_greedy(stock, prompt, 5)] * 3]
    for prompt, ids, logprobs in zip(prompts, out.completion_ids[2::3], out.logprobs[2::3], strict=True):
        assert logprobs == pytest.approx(forward_logprobs(stock, prompt, ids).tolist(), abs=2e-4)
    assert counts == [33, 33, 5, 33, 7]  # The system prompt and the short one, and then the three questions.


def test_many_short_prompts_share_one_forward(monkeypatch):
    counts = count_prefills(monkeypatch)
    generate(load_model(tiny("lfm2_moe")), token_lists(*[6] * 40), max_new_tokens=1, num_return_sequences=2)
    assert counts == [40 * 5]


def test_a_model_with_no_attention_runs_on_the_engine():
    model = tiny("nemotron_h", layers_block_type=["mamba", "moe", "mamba"], use_cache=False)
    ours, stock = pair(model, default_lora())
    sequences = [Sequence(tuple(ids), seed, 6) for seed, ids in enumerate(token_lists(20, 3) * 2)]
    complete(ours, sequences, SamplingParams())
    assert not runner_of(ours).spec.layers
    assert_stock_logprobs(stock, sequences)


@pytest.mark.parametrize(("family", "ahead"), [(DELTA_NET, True), ("nemotron_h", False)])
def test_samples_and_routes_are_the_same_with_little_memory(family, ahead, monkeypatch):
    """Sequences wait, stop and are preempted, and blocks and slots take each other's memory."""
    model = load_model(tiny(family), default_lora())
    params = SamplingParams(stop_token_ids=(3,))
    roomy, tight = (
        [Sequence(tuple(ids), seed, 50 - 5 * seed) for seed, ids in enumerate(token_lists(30, 5, 1) * 2)]
        for _ in range(2)
    )
    complete(model, roomy, params, record_routes=True)

    preemptions = []
    preempt = scheduler.Scheduler.preempt
    monkeypatch.setattr(scheduler.Scheduler, "preempt", lambda self: preemptions.append(preempt(self)))
    monkeypatch.setattr(scheduler, "LOOKAHEAD", 4)
    needed = 5 * SlotLayout(recurrent_ops(model)).nbytes + 11 * runner_of(model).spec.block_bytes
    limit_memory(monkeypatch, int(needed / POOL_SHARE))
    run_ahead_eagerly(monkeypatch, ahead)
    session.release_cuda_graphs(model)
    complete(model, tight, params, record_routes=True)
    assert preemptions
    assert_same_sequences(tight, roomy)


def test_a_slot_that_does_not_fit_is_an_error(monkeypatch):
    model = load_model(tiny(DELTA_NET))
    generate(model, [[5, 6]], max_new_tokens=1)
    limit_memory(monkeypatch, 5 * runner_of(model).spec.block_bytes + 100)
    with pytest.raises(torch.OutOfMemoryError, match="one sequence"):
        generate(model, [[5, 6]], max_new_tokens=1)


def next_turn(sequences):
    return [Sequence((*each.token_ids, 20, 21, 22), 9, 4, routes=each.routes) for each in sequences]


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_later_turn_goes_on_from_the_state_at_the_stop_token(family, monkeypatch):
    """The device decodes up to seven tokens past a stop, and the batch is uploaded again meanwhile."""
    ours, stock = pair(tiny(family), default_lora())
    run_ahead_eagerly(monkeypatch)
    cache = session.KVCache()
    first = [Sequence(tuple(ids), seed, 14) for seed, ids in enumerate(token_lists(21, 4) * 4)]
    complete(ours, first, STOPS, record_routes=True, cache=cache)
    assert len({len(each.output_ids) for each in first if each.finish_reason == "stop"}) > 2
    second = next_turn(first)
    counts = count_prefills(monkeypatch)
    complete(ours, second, STOPS, record_routes=True, cache=cache)
    assert counts == [3 * len(second)]
    assert_stock_logprobs(stock, second)
    fresh = next_turn(first)
    complete(ours, fresh, STOPS, record_routes=True)
    assert_same_sequences(second, fresh)


def test_a_sequence_that_the_host_ends_leaves_only_its_prompts_state(monkeypatch):
    ours, stock = pair(tiny(DELTA_NET), default_lora())
    run_ahead_eagerly(monkeypatch)
    cache = session.KVCache()
    stopped, aborted = (Sequence(tuple(ids), 0, 30) for ids in token_lists(21, 9))
    stopped.should_stop = lambda output_ids: True
    with session.open_engine(ours, SamplingParams(), cache=cache) as running:
        running.add(stopped)
        running.add(aborted)
        while not running.step():
            pass
        assert aborted.num_in_flight
        never_started = Sequence((5, 6, 7), 0, 9)
        running.add(never_started)
        for sequence in (aborted, never_started):
            running.abort(sequence)
        assert not running.blocks.tree.demand
    second = next_turn([stopped, aborted])
    counts = count_prefills(monkeypatch)
    complete(ours, second, SamplingParams(), cache=cache)
    assert counts == [2 * (4 + 3)]
    assert_stock_logprobs(stock, second)


@pytest.mark.gpu
def test_graphs_leave_a_stopped_rows_state_for_the_next_turn(monkeypatch):
    ours, stock = pair(tiny(DELTA_NET), default_lora())
    for _ in range(2):  # The second time, the graphs are older than the slots.
        cache = session.KVCache()
        first = [Sequence(tuple(ids), seed, 14) for seed, ids in enumerate(token_lists(21, 4) * 4)]
        complete(ours, first, STOPS, cache=cache)
        second = next_turn(first)
        counts = count_prefills(monkeypatch)
        complete(ours, second, STOPS, cache=cache)
        assert counts == [3 * len(second)] and runner_of(ours).graphs
        assert_stock_logprobs(stock, first + second)
