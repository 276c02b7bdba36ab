"""Decoder layers played from CUDA graphs, against stock. Without a GPU, `tape.py` stands in for the graphs."""

import gc
from functools import partial

import pytest
import torch
from support.kernel_cases import DEVICE_INFO, relative_error
from support.tiny import (
    DEVICE,
    adapter_weights,
    even_share,
    exchanges,
    logged,
    lora,
    pair,
    prompts,
    settings,
    tiny,
    token_lists,
    tokenizer,
)  # fmt: skip

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, load_model
from trainer_ext.cuda_graphs import capture, piecewise, segments
from trainer_ext.models.inspection import base_model
from trainer_ext.platforms import device, ops
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.sequence import SamplingParams, Sequence
from trainer_ext.scoring.forward import score_tokens

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def played(monkeypatch):
    """The number of tokens in each forward that is played, recomputation included."""
    if DEVICE.type == "cpu":
        from tape import Tape

        monkeypatch.setattr(piecewise, "Recorder", Tape)
        monkeypatch.setattr(ops, "uses_triton", lambda _: True)
        monkeypatch.setattr(ops, "has_graphs", lambda _: True)
        monkeypatch.setattr(ops, "_chip", lambda _: DEVICE_INFO)
        monkeypatch.setattr(ops, "_tiles", ops._tiles.__wrapped__)
    monkeypatch.setattr(piecewise, "SIZES", (8, 16))
    counts, play = [], segments.Pieces.through_attention
    monkeypatch.setattr(
        segments.Pieces, "through_attention", lambda self, x, *rest: counts.append(len(x)) or play(self, x, *rest)
    )
    return counts


def checkpointed(family="qwen3_moe", config=None, **changes):
    models = pair(tiny(family, **changes), config)
    for model in models:
        model.train().activation_checkpointing_enable()
    return *models, piecewise.PiecewiseGraphRunner(training=True)


def loss_of(model, rows, length, balance=True):
    """The first row is padded."""
    ids = torch.tensor(token_lists(*[length] * rows), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[0, -1] = rows == 1
    extra = {"output_router_logits": True} if balance else {}
    return model(ids, mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False, **extra).loss


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "llama"])
def test_loss_and_gradients_equal_stock_as_sizes_and_weights_change(family, played):
    routed = family != "llama"
    config = lora(target_modules=["k_proj", "o_proj"], **{} if routed else {"target_parameters": None})
    ours, stock, recorded = checkpointed(family, config, **{"router_aux_loss_coef": 0.5} if routed else {})
    for rows, length in ((2, 4), (1, 5)):
        with recorded.playing(base_model(ours)):
            got = gradients(ours, loss_of(ours, rows, length, routed))
        torch.testing.assert_close(got, gradients(stock, loss_of(stock, rows, length, routed)), atol=2e-5, rtol=1e-4)
        for model in (ours, stock):
            torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert played == [8] * 4 + [5] * 4


def test_several_forwards_before_one_backward_of_which_one_is_too_large(played, monkeypatch):
    monkeypatch.setattr(piecewise, "SIZES", (4, 8))
    ours, stock, recorded = checkpointed(num_hidden_layers=1)
    with recorded.playing(base_model(ours)):
        losses = [sum(loss_of(model, 1, length, False) for length in (3, 9, 6, 2)) for model in (ours, stock)]
    torch.testing.assert_close(*map(gradients, (ours, stock), losses), atol=2e-5, rtol=1e-4)
    assert played == [3, 6, 2, 2, 6, 3]


def test_a_change_of_scale_or_a_broken_step_leaves_nothing_behind():
    ours, stock, recorded = checkpointed(num_hidden_layers=1)
    with recorded.playing(base_model(ours)):
        broken = torch.full((1, 8, 64), torch.nan, device=DEVICE)
        ours(inputs_embeds=broken, use_cache=False).logits.sum().backward()
        for _ in range(2):
            results = [gradients(model, loss_of(model, 1, 5, False)) for model in (ours, stock)]
            torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
            for module in (*ours.modules(), *stock.modules()):
                if hasattr(module, "scale_layer"):
                    module.scale_layer(2)


def test_packed_rows_on_given_routes(played):
    ours, _, recorded = checkpointed()
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 10, 0]], device=DEVICE)
    routes = [torch.rand(length, 2, 4).topk(2).indices.byte() for length in (4, 3)]

    def results():
        scored = score_tokens(ours, ids, ids > 0, 2, pack=True, routes=routes, balance=True)
        return scored.flips, scored.load, gradients(ours, scored.logprobs.sum() + scored.balance_loss)

    with recorded.playing(base_model(ours)):
        got = results()
    torch.testing.assert_close(got, results(), atol=2e-5, rtol=1e-4)
    assert played == [7] * 4 and got[0] > 0


def test_prefill_sees_each_step(played, monkeypatch):
    monkeypatch.setattr(ops, "has_graphs", lambda found: found.type == "cuda")
    model, recorded = load_model(tiny(num_hidden_layers=1), lora()), piecewise.PiecewiseGraphRunner(training=False)
    for lengths in ((4, 5), (6,)):
        rows = [[Sequence(tuple(prompt), 0, 1) for prompt in token_lists(*lengths)] for _ in range(2)]
        for some, used in zip(rows, (recorded, None), strict=True):
            complete(model, some, SamplingParams(), record=True, graphs=used)
        for got, wanted in zip(*rows, strict=True):
            assert got.tokens == wanted.tokens and got.logprobs == pytest.approx(wanted.logprobs, abs=1e-5)
            assert torch.equal(torch.cat(got.routes), torch.cat(wanted.routes))
        for weight in model.parameters():
            weight.data *= 1 + weight.requires_grad
    assert played == [7, 5]


def hook(model):
    base_model(model).model.layers[0].mlp.register_forward_hook(lambda *_: None)


def own_forward(model):
    block = base_model(model).model.layers[0].mlp
    block.forward = partial(lambda x: type(block).forward(block, x))


@pytest.mark.parametrize(
    ("changes", "change", "reason"),
    [({}, hook, "hooks"), ({}, own_forward, "not known"), ({"attention_dropout": 0.1}, None, "dropout"),
     ({"family": "mixtral", "router_jitter_noise": 0.1}, None, "jitter"), ({"hidden_act": "gelu"}, None, "experts"),
     ({}, lambda model: model.activation_checkpointing_disable(), "checkpointing"),
     ({}, lambda model: model.set_attn_implementation("eager"), "SDPA"),
     ({}, lambda model: base_model(model).model.layers[0].mlp.requires_grad_(), "besides the adapters"),
     ({"config": lora(use_dora=True, target_parameters=None)}, None, "plain LoRA"),
     ({"family": "olmoe"}, None, "OlmoeForCausalLM")],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_what_a_graph_cannot_do_runs_as_before_and_says_why(changes, change, reason, played, caplog):
    ours, _, recorded = checkpointed(num_hidden_layers=1, **changes)
    if change:
        change(ours)
    with recorded.playing(base_model(ours)):
        assert loss_of(ours, 1, 2, False).isfinite()
    assert not played and any("CUDA graphs" in line and reason in line for line in caplog.messages)


def test_fp32_weights_under_autocast_are_not_blamed_on_the_adapter(played, caplog):
    ours, _, recorded = checkpointed(num_hidden_layers=1)
    with recorded.playing(base_model(ours)), torch.autocast(DEVICE.type, torch.float16):
        loss_of(ours, 1, 2, False)
    assert not played and "autocast changes their dtype" in caplog.text


def sft(folder, **options):
    options = {"max_steps": 1, "per_device_train_batch_size": 1, "pad_to_multiple_of": None, **options}
    config = SFTConfig(**settings(folder, **options))
    return SFTTrainer(tiny(num_hidden_layers=1), config, None, exchanges(1), None, tokenizer(), peft_config=lora())


def test_the_trainer_plays_unless_told_not_to_or_short_of_room(tmp_path, played, monkeypatch, caplog):
    monkeypatch.setattr(capture, "MIN_FREE_FOR_GRAPHS", 0)
    sft(tmp_path).train()
    assert len(played) == 2
    sft(tmp_path, layer_graphs=False).train()
    monkeypatch.setattr(capture, "MIN_FREE_FOR_GRAPHS", 2**50)
    sft(tmp_path).train()
    assert len(played) == 2 and "is left beside the weights" in caplog.text


def test_a_large_batch_takes_the_graphs_memory_only_if_it_is_short(monkeypatch):
    ours, _, recorded = checkpointed(num_hidden_layers=1)
    with recorded.playing(base_model(ours)):
        loss_of(ours, 1, 3, False)
        for free, kept in ((2**40, True), (2**20, False)):
            monkeypatch.setattr(piecewise, "free_memory", lambda _, free=free: free)
            loss_of(ours, 1, 17, False)
            assert bool(recorded.recorder) == kept


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_real_widths_equal_the_eager_layers_and_share_their_memory(format, played, monkeypatch):
    monkeypatch.setattr(piecewise, "SIZES", (512, 1024))
    widths = {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 256, "num_hidden_layers": 6}
    widths["num_experts_per_tok"] = 4  # All of them, so that no rounding flips a choice.
    model = load_model(tiny(dtype=torch.bfloat16, initializer_range=0.02, **widths), lora(r=16), weight_format=format)
    model.train().activation_checkpointing_enable()
    recorded = piecewise.PiecewiseGraphRunner(training=True)
    for rows, length in ((2, 500), (1, 300), (3, 290)):
        with torch.autocast("cuda", torch.bfloat16), recorded.playing(base_model(model)):
            loss = loss_of(model, rows, length)
        got, wanted = gradients(model, loss), gradients(model, loss_of(model, rows, length))
        assert max(map(relative_error, [got[0], *got[1]], [wanted[0], *wanted[1]])) < 3e-2
    assert len(played) == 36
    held, free = recorded.recorder.held, device.free_memory(DEVICE)
    assert 0 < held <= capture.held_by_graphs(DEVICE) and held < 2**27 and free > 0
    del recorded, loss
    gc.collect()
    assert capture.held_by_graphs(DEVICE) == 0


@pytest.mark.gpu
def test_grpo_trains_the_same_with_and_without(tmp_path, played, monkeypatch):
    monkeypatch.setattr(piecewise, "SIZES", (32, 64, 128))
    results = []
    for on in (True, False):
        options = {"num_generations": 2, "max_completion_length": 8, "optim": "sgd", "beta": 0.1, "layer_graphs": on}
        config = GRPOConfig(**settings(tmp_path, **options))
        trainer = GRPOTrainer(tiny(), even_share, config, prompts(), None, tokenizer(), peft_config=lora())
        trainer.train()
        results.append((logged(trainer, "grad_norm"), logged(trainer, "reward"), adapter_weights(trainer.model)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert len(played) == 3 * 2 * 3  # In each step and layer: prefill, forward and recomputation.
