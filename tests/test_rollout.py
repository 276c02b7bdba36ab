"""`generate` and the engine. On a GPU these run on the Triton kernels and CUDA graphs."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import DEVICE, VOCABULARY, forward_logprobs, lora, pair, stock_greedy, tiny, token_lists
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from trainer_ext import generate, load_model
from trainer_ext.backends import ops
from trainer_ext.layers.dense import RMSNorm
from trainer_ext.rollout import decoder, engine, prefill, scheduler
from trainer_ext.rollout.sampling import Row, Sampling

SAMPLE = {"do_sample": True, "top_k": 0, "max_new_tokens": 20, "seed": 3}


def test_greedy_equals_stock_over_many_pages_and_prefill_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 24)
    ours, stock = pair()
    lists = token_lists(1, 2, 16, 17, 18, 70)
    assert generate(ours, lists, max_new_tokens=36).completion_ids == [stock_greedy(stock, ids, 36) for ids in lists]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "llama"])
def test_sums_inside_norms_equal_stock_and_yield_to_hooks(family, monkeypatch):
    model = tiny(family)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data.uniform_(0.5, 2)
    (ours, stock), (prompt,), sums = pair(model, lora(target_parameters=None)), token_lists(9), []
    of_sum = RMSNorm.of_sum
    monkeypatch.setattr(RMSNorm, "of_sum", lambda *given: sums.append(1) or of_sum(*given))
    for fused in (True, False):
        assert generate(ours, [prompt], max_new_tokens=8).completion_ids == [stock_greedy(stock, prompt, 8)]
        assert bool(sums) == fused
        sums.clear()
        engine.drop_engine(ours.get_base_model())
        for each in (ours, stock):
            each.get_decoder().layers[0].register_forward_hook(lambda _, given, out: -out)


def test_a_large_adapter_on_the_experts_alone_reaches_the_rollout():
    ours, stock = pair(config=lora(target_modules=[], lora_alpha=40))
    (prompt,) = token_lists(9)
    adapted = generate(ours, [prompt], max_new_tokens=12).completion_ids[0]
    assert adapted == stock_greedy(stock, prompt, 12)
    with ours.disable_adapter(), stock.disable_adapter():
        assert (
            generate(ours, [prompt], max_new_tokens=12).completion_ids[0] == stock_greedy(stock, prompt, 12) != adapted
        )


def test_rollouts_see_a_step_and_a_reloaded_adapter(tmp_path):
    model, (prompt,) = load_model(tiny(), lora()), token_lists(9)

    def logprobs():
        out = generate(model, [prompt], **SAMPLE)
        wanted = forward_logprobs(model, prompt, out.completion_ids[0])
        torch.testing.assert_close(torch.tensor(out.logprobs[0]), wanted, atol=1e-4, rtol=0)
        return out.logprobs

    first = logprobs()
    model.save_pretrained(tmp_path)
    graphs = dict(engine._engines[model.get_base_model()].decoder.graphs)
    ids = torch.tensor([prompt], device=DEVICE)
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    assert logprobs() != first
    if DEVICE.type == "cuda":
        assert graphs and graphs == engine._engines[model.get_base_model()].decoder.graphs
    model.load_adapter(tmp_path, "default", is_trainable=True)
    assert logprobs() == first


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_graph_replay_equals_eager_decode(dtype):
    model, lists = load_model(tiny(dtype=dtype), lora()), token_lists(3, 20, 41, 5)
    options = {**SAMPLE, "eos_token_id": None}
    replayed = generate(model, lists, **options)
    used = engine._engines[model.get_base_model()].decoder
    assert used.graphs
    used.graphs, used.graphed = {}, False
    assert generate(model, lists, **options) == replayed


def test_samples_do_not_depend_on_the_queue_or_on_free_memory(monkeypatch, caplog):
    model, lists = load_model(tiny(), lora()), token_lists(5, 40, 3, 22)
    options = {**SAMPLE, "num_return_sequences": 3, "eos_token_id": list(range(1, 9))}
    free = generate(model, lists, **options)
    assert len(set(map(len, free.completion_ids))) > 3
    assert all(ids[-1] < 9 or len(ids) == 20 for ids in free.completion_ids)
    assert generate(model, lists, **{**options, "seed": 4}).completion_ids != free.completion_ids
    monkeypatch.setattr(engine, "free_memory", lambda _: 20 * 8192)
    assert generate(model, lists, **options).completion_ids == free.completion_ids
    assert "some rows wait" in caplog.text
    monkeypatch.setattr(engine, "free_memory", lambda _: 8192)
    with pytest.raises(torch.OutOfMemoryError, match="max_new_tokens"):
        generate(model, lists, **options)


def test_rows_that_outgrow_the_pages_step_back_and_end_the_same(monkeypatch):
    model, results, stepped_back = load_model(tiny(), lora()), [], []
    monkeypatch.setattr(scheduler, "AHEAD", 8)
    step_back = scheduler.Scheduler._step_back
    monkeypatch.setattr(scheduler.Scheduler, "_step_back", lambda self: stepped_back.append(step_back(self)))
    for pages in (1000, 13):
        monkeypatch.setattr(engine.Engine, "_available_pages", lambda *_, pages=pages: pages)
        rows = [Row(tuple(prompt), key, 70 - 9 * key) for key, prompt in enumerate(token_lists(70, 5) * 2)]
        engine.roll_out(model, rows, Sampling(), record=True)
        results.append(rows)
        assert bool(stepped_back) == (pages == 13)
    for roomy, tight in zip(*results, strict=True):
        assert tight.tokens == roomy.tokens and tight.logprobs == pytest.approx(roomy.logprobs, abs=1e-4)
        assert torch.equal(torch.cat(tight.routes), torch.cat(roomy.routes))


@pytest.mark.parametrize("pages", [1000, 13])
def test_running_ahead_of_the_host_changes_nothing(pages, monkeypatch):
    """Rows stop, reach their limits, step back and enter while steps are unread. Each step is run eagerly."""
    model, results = load_model(tiny(), lora()), []
    monkeypatch.setattr(scheduler, "AHEAD", 8)
    monkeypatch.setattr(engine, "MOST_ROWS", 5)
    monkeypatch.setattr(engine.Engine, "_available_pages", lambda *_: pages)
    monkeypatch.setattr(engine.Decoder, "_step_and_capture", engine.Decoder._step)
    for ahead in (False, True):
        monkeypatch.setattr(engine.ops, "has_graphs", lambda _, ahead=ahead: ahead)
        engine.drop_engine(model.get_base_model())
        results.append([Row(tuple(prompt), key, 57 - 7 * key) for key, prompt in enumerate(token_lists(70, 5, 1) * 3)])
        engine.roll_out(model, results[-1], Sampling(repetition_penalty=1.5, stop_tokens=(3, 4)), record=True)
    assert {len(row.tokens) == row.limit for row in results[0]} == {False, True}
    for plain, early in zip(*results, strict=True):
        assert early.tokens == plain.tokens and early.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        assert torch.equal(torch.cat(early.routes), torch.cat(plain.routes))


def test_the_experts_skip_the_rows_that_pad_a_large_batch(monkeypatch):
    (ours, stock), lists, given_ids = pair(), token_lists(4, 5, 6), []
    monkeypatch.setattr(decoder, "MOST_UNMASKED", 2)
    monkeypatch.setattr(ops, "has_graphs", lambda _: True)
    monkeypatch.setattr(engine.Decoder, "_step_and_capture", engine.Decoder._step)
    experts = ops.fused_moe
    monkeypatch.setattr(ops, "fused_moe", lambda x, ids, *rest: given_ids.append(ids) or experts(x, ids, *rest))
    assert generate(ours, lists, max_new_tokens=6).completion_ids == [stock_greedy(stock, ids, 6) for ids in lists]
    assert (given_ids[-1] < stock.config.num_experts).sum(1).tolist() == [2, 2, 2, 0]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shapes=st.lists(st.tuples(st.sampled_from([1, 30, 200]), st.integers(1, 400)), min_size=1, max_size=12),
    spare=st.integers(0, 60),
)
def test_the_scheduler_ends_every_row_and_gives_no_page_twice(shapes, spare):
    rows = [Row((7,) * prompt, 0, limit) for prompt, limit in shapes]
    plan = scheduler.Scheduler(rows, max(map(scheduler.pages_of, rows)) + spare, 5, None)
    while plan.running or plan.waiting:
        plan.admit()
        prompts = {id(each.prompt): each.prompt.pages for each in plan.running}
        pages = sum([*prompts.values(), *(each.own_pages for each in plan.running)], plan.free)
        assert plan.running and len(pages) == len(set(pages))
        for each in plan.running:
            each.row.tokens += [0] * min(8, each.row.limit - len(each.row.tokens))
            assert len(each.row.tokens) <= 16 * len(each.own_pages)
            if len(each.row.tokens) == each.row.limit:
                plan.finish(each)
        plan.grow(8)


def test_a_prompt_is_prefilled_once_for_its_group():
    model, seen = load_model(tiny()), []
    generate(model, [[5]], max_new_tokens=1)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    generate(model, token_lists(30), num_return_sequences=4, **SAMPLE)
    assert [count for count in seen if count > 4] == [29]


@pytest.mark.parametrize(
    ("options", "warper"),
    [({}, None), ({"top_k": 5}, TopKLogitsWarper(5)), ({"top_p": 0.4}, TopPLogitsWarper(0.4)),
     ({"min_p": 0.3}, MinPLogitsWarper(0.3))],
)  # fmt: skip
def test_tokens_are_drawn_from_the_distribution_of_transformers(options, warper):
    model, (prompt,), draws = load_model(tiny()), token_lists(4), 3000
    out = generate(
        model, [prompt], **{**SAMPLE, "max_new_tokens": 1, **options}, temperature=0.5, num_return_sequences=draws
    )
    with torch.no_grad():
        scores = model(torch.tensor([prompt], device=DEVICE)).logits[:, -1].cpu() / 0.5
    wanted = (warper(None, scores) if warper else scores).softmax(1)[0]
    counts = Counter(ids[0] for ids in out.completion_ids)
    got = torch.tensor([counts[token] for token in range(VOCABULARY)])
    assert ((got - draws * wanted).abs() <= 5 * (draws * wanted).sqrt()).all()
    assert out.logprobs[0][0] == pytest.approx(scores.log_softmax(1)[0, out.completion_ids[0][0]].item(), abs=1e-4)


def test_a_repetition_penalty_equals_stock():
    ours, stock = pair()
    ours.generation_config.repetition_penalty = stock.generation_config.repetition_penalty = 1.7
    (prompt,) = token_lists(30)
    assert generate(ours, [prompt], GenerationConfig(max_new_tokens=25)).completion_ids == [
        stock_greedy(stock, prompt, 25)
    ]


def test_an_fp8_cache_is_close_and_off_by_default():
    model, (prompt,) = load_model(tiny(), lora()), token_lists(40)
    gaps = []
    for options in ({}, {"kv_cache_dtype": "fp8"}):
        out = generate(model, [prompt], **SAMPLE, **options)
        gaps.append(
            (torch.tensor(out.logprobs[0]) - forward_logprobs(model, prompt, out.completion_ids[0])).abs().mean()
        )
    assert gaps[0] < 1e-4 < gaps[1] < 0.1


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [([[5], []], {}, "Prompt 1 is empty"), ([[5, 96]], {}, "id 96, outside"), ([[-1]], {}, "id -1, outside"),
     ([[5] * 4097], {}, "4097 tokens.*context is 4096"), ([5, 6], {}, "not a list of token ids"),
     (["text"], {}, "not a list of token ids"), ([[5]], {"num_beams": 2}, "num_beams"),
     ([[5]], {"max_tokens": 2}, "max_tokens"), ([[5]], {"do_sample": True, "temperature": 0}, "temperature"),
     ([[5]], {"max_new_tokens": 0}, "max_new_tokens"), ([[5]], {"kv_cache_dtype": "int4"}, "int4")],
)  # fmt: skip
def test_bad_input_is_refused(lists, options, message):
    with pytest.raises(ValueError, match=message):
        generate(load_model(tiny()), lists, **options)


def test_the_model_is_left_as_it_was_and_can_be_copied_and_freed():
    model = load_model(tiny(), lora()).train()
    ids = torch.tensor(token_lists(6, 6), device=DEVICE)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=DEVICE)
    before = model(ids, mask).logits
    out = generate(model, token_lists(5), **SAMPLE)
    assert model.training and torch.equal(model(ids, mask).logits, before)
    assert generate(copy.deepcopy(model), token_lists(5), **SAMPLE) == out
    alive = weakref.ref(model.get_base_model())
    del model, before
    gc.collect()
    assert alive() is None


def second_turn(model, kept, embedded):
    how = Sampling(stop_tokens=tuple(range(1, 9)))
    first = [Row(tuple(prompt), key, 30) for key, prompt in enumerate(token_lists(21, 4) * 3)]
    engine.roll_out(model, first, how, record=True, kept=kept)
    tools = token_lists(1, 40, 9, 17)
    rows = [Row((*row.prompt, *row.tokens, *tool), 9, 12) for row, tool in zip(first[1:], tools, strict=False)]
    rows.append(Row((7, 8, 9), 3, 12))
    hook = model.get_input_embeddings().register_forward_hook(lambda _, ids, out: embedded.append(ids[0].numel()))
    engine.roll_out(model, rows, how, record=True, kept=kept)
    hook.remove()
    return rows


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_later_turn_reuses_the_pages_of_the_earlier_one(family):
    model, again, reused = load_model(tiny(family), lora(target_modules=["o_proj"])), [], []
    for fresh, kept in zip(
        second_turn(model, None, again), second_turn(model, engine.KeptPages(), reused), strict=True
    ):
        assert kept.tokens == fresh.tokens and kept.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)
        assert torch.equal(torch.cat(kept.routes), torch.cat(fresh.routes))
    assert reused[0] == 1 + 40 + 9 + 17 + 2 < again[0] - 50


def test_latent_attention_stores_the_latent():
    model = load_model(tiny("deepseek_v3"))
    generate(model, [[5, 6]], max_new_tokens=1)
    assert engine._engines[model].layout.page_bytes == 16 * 3 * (32 + 16) * 4
