"""A user's own loop over `generate` gets routing replay, importance correction and the prefix cache."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support.rollouts import count_prefills, unserved_hybrid
from support.tiny import even_share, logged, lora, prompts, settings, tiny, tokenizer

from trainer_ext import GRPOConfig, GRPOTrainer, generate
from trainer_ext.rollout.token_trie import TokenTrie
from trainer_ext.trainers.rollouts import GenerationBatch

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

OBSERVATION = [7, 8, 9]
TURN = {"max_new_tokens": 3, "eos_token_id": [], "do_sample": True, "top_k": 0}


@dataclass
class Loop:
    """A `rollout_func` of two turns. The second runs on another thread, in another order."""

    gives_logprobs: bool = True
    between_turns: object = lambda model, rows: None
    edit: object = lambda output: None

    def __call__(self, texts, trainer):
        prompt_ids = [[5] * 40 + ids for ids in tokenizer()(texts).input_ids]
        first = generate(trainer.model, prompt_ids, trainer.generation_config, **TURN)
        rows = [prompt + ids + OBSERVATION for prompt, ids in zip(prompt_ids, first.completion_ids, strict=True)]
        self.between_turns(trainer.model, rows)
        with ThreadPoolExecutor() as threads:
            second = threads.submit(generate, trainer.model, rows[::-1], **TURN).result()
        logprobs = [a + [0.0] * 3 + b for a, b in zip(first.logprobs, second.logprobs[::-1], strict=True)]
        output = {
            "prompt_ids": prompt_ids,
            "completion_ids": [
                a + OBSERVATION + b for a, b in zip(first.completion_ids, second.completion_ids[::-1], strict=True)
            ],
            "logprobs": logprobs if self.gives_logprobs else None,
            "env_mask": [[1, 1, 1, 0, 0, 0, 1, 1, 1]] * len(rows),
        }
        self.edit(output)
        return output


def trained(folder, rollout_func, model=None, **changes):
    config = GRPOConfig(**settings(folder, **{"num_generations": 2, "max_steps": 1, **changes}))
    model = model or tiny(num_hidden_layers=1)
    adapter = lora(target_modules=["o_proj"])
    torch.manual_seed(1)
    trainer = GRPOTrainer(
        model, even_share, config, prompts(), None, tokenizer(), peft_config=adapter, rollout_func=rollout_func
    )
    trainer.train()
    assert trainer.rollout_func is rollout_func
    return trainer


def routed_otherwise_in_rollouts():
    """A model of one layer, whose router sees other inputs in a rollout than in the update."""
    model = tiny(num_hidden_layers=1)
    router = model.model.layers[0].mlp.gate
    router.register_forward_pre_hook(lambda _, args: None if router.training else (args[0].roll(1, -1), *args[1:]))
    return model


@pytest.mark.parametrize("routing_replay", [True, False])
def test_the_update_takes_the_experts_of_every_turn(tmp_path, routing_replay):
    model = routed_otherwise_in_rollouts()
    moe = model.model.layers[0].mlp
    weight = moe.gate.weight
    differing = []

    def compare(_, inputs):
        if torch.is_grad_enabled():
            x, used, _ = inputs
            in_rollout = (x.roll(1, -1) @ weight.T).topk(used.shape[1]).indices
            differing.append((used.sort().values != in_rollout.sort().values).any(1).sum().item())

    moe.experts.register_forward_pre_hook(compare)
    trained(tmp_path, Loop(), model, routing_replay=routing_replay)
    # The last token of each of the four rows never went through the model.
    assert differing and (max(differing) <= 4 if routing_replay else min(differing) > 20)


def test_the_update_is_corrected_whether_or_not_the_loop_returns_logprobs(tmp_path):
    def step(gives_logprobs, is_corrected):
        model = routed_otherwise_in_rollouts()
        options = {"routing_replay": False, "vllm_importance_sampling_correction": is_corrected}
        return logged(trained(tmp_path, Loop(gives_logprobs), model, **options), "grad_norm")

    given_back, recorded, uncorrected = step(True, True), step(False, True), step(True, False)
    assert recorded == pytest.approx(given_back, rel=1e-4)
    assert uncorrected != pytest.approx(given_back, rel=1e-3)


@pytest.mark.parametrize(
    "make_model",
    [
        pytest.param(lambda: tiny(num_hidden_layers=1), id="attention"),
        pytest.param(lambda: tiny("qwen3_next"), id="hybrid", marks=pytest.mark.slow),
    ],
)
def test_a_later_turn_hits_the_prefix_cache_and_a_later_step_does_not(tmp_path, monkeypatch, make_model):
    model = make_model()
    num_tokens = count_prefills(monkeypatch)
    second_turns = []
    loop = Loop(False, lambda *_: num_tokens.clear(), lambda _: second_turns.append(max([0, *num_tokens])))
    trainer = trained(tmp_path, loop, model, max_steps=2, learning_rate=0.1)
    # Its prefill has four rows of over 40 tokens, and only the observations are new. They may join decode steps.
    assert len(second_turns) == 2 and max(second_turns) < 40
    assert min(logged(trainer, "rollout/prefix_cache_hit_rate")) > 0.5
    assert max(logged(trainer, "mismatch/max_logprob_gap")) < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0, 0]


@pytest.mark.slow
def test_a_model_on_transformers_cache_is_replayed_too(tmp_path):
    trainer = trained(tmp_path, Loop(gives_logprobs=False), unserved_hybrid())
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0]


def test_turns_of_the_base_model_share_nothing_with_the_policy(tmp_path):
    replies = []

    def ask_the_base_model(model, rows):
        with model.disable_adapter():
            replies.append((rows, generate(model, rows, max_new_tokens=2).logprobs))

    trainer = trained(tmp_path, Loop(False, ask_the_base_model), tiny())
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3
    [(rows, logprobs)] = replies
    torch.testing.assert_close(logprobs, generate(tiny(), rows, max_new_tokens=2).logprobs, atol=1e-4, rtol=0)


def test_a_row_that_was_not_sampled_leaves_the_others_replayed(tmp_path, caplog):
    def add_a_demonstration(output):
        output["prompt_ids"][0] = [6, 6]

    trainer = trained(tmp_path, Loop(False, edit=add_a_demonstration))
    assert "did not sample" in caplog.text
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0]


def test_a_row_that_ended_on_the_loops_own_stop_token_is_not_truncated(tmp_path):
    def rollout(texts, trainer):
        prompt_ids = tokenizer()(texts).input_ids
        stop_token_ids = list(range(len(tokenizer())))
        output = generate(trainer.model, prompt_ids, eos_token_id=stop_token_ids, suppress_tokens=[0, 1, 2])
        return {"prompt_ids": prompt_ids, "completion_ids": output.completion_ids, "logprobs": output.logprobs}

    assert logged(trained(tmp_path, rollout), "completions/clipped_ratio") == [0]


def test_a_row_that_a_subclass_has_cut_keeps_its_routes():
    batch = GenerationBatch((), 0)
    first, second = batch.next_turn([(1, 2), (1, 3)], [4, 4])
    first.output_ids, first.routes = [4, 5, 6], [torch.arange(4)]
    second.output_ids, second.routes = [4], [torch.tensor([0, 9])]
    routes = batch.routes([[1, 2], [1, 3]], [[4], [4, 7]])
    assert [row.tolist() for row in routes] == [[0, 1, 2], [0, 9]]


@hypothesis_settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), max_size=6).map(tuple), max_size=8))
def test_a_token_keeps_its_first_value(sequences):
    trie = TokenTrie()
    first = {}
    for index, token_ids in enumerate(sequences):
        starts = [token_ids[: end + 1] for end in range(len(token_ids))]
        found = trie.longest_prefix(token_ids)
        assert ([] if found is None else found.tolist()) == [first[start] for start in starts if start in first]
        trie.insert(token_ids, torch.arange(len(token_ids)) + 10 * index)
        for position, start in enumerate(starts):
            first.setdefault(start, position + 10 * index)
