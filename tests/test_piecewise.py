"""Decoder layers replayed from CUDA graphs, against stock. Without a GPU, `support/tape.py` stands in for them."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from models import SHAPES, build
from peft import LoraConfig
from support.kernel_cases import DEVICE_INFO, relative_error
from support.preferences import make_trainer, pairs, run
from support.published import write_published
from support.tiny import (
    DEVICE,
    FAMILIES,
    adapter_weights,
    even_share,
    exchanges,
    forward_logprobs,
    logged,
    lora,
    pair,
    prompts,
    settings,
    tiny,
    token_lists,
    tokenizer,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import pad_sequence

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, generate, load_model
from trainer_ext.cuda_graphs import piecewise, segments
from trainer_ext.cuda_graphs.piecewise import CAPTURE_SIZES
from trainer_ext.layers.decoder_layer import is_capturable, set_layer_body
from trainer_ext.layers.forward_batch import ForwardBatch, current_batch
from trainer_ext.layers.recompute import offload_inputs_from
from trainer_ext.models.inspection import base_model, decoder_layers
from trainer_ext.models.patch import apply_fast_paths
from trainer_ext.models.probe import probe, run_backbone
from trainer_ext.models.specs import SPECS
from trainer_ext.platforms import memory, ops
from trainer_ext.rollout import session
from trainer_ext.rollout.generate import complete
from trainer_ext.rollout.sequence import SamplingParams, Sequence
from trainer_ext.scoring.forward import IGNORE_INDEX, ScoringOptions, score_completions, score_tokens
from trainer_ext.scoring.packing import packed_layout
from trainer_ext.trainers import graphs

pytest.importorskip("triton")

# Between them they have every kind of layer, splitting op and argument.
DISTINCT_FAMILIES = ("qwen3_5_moe_text", "qwen4_moe_text", "gemma4_text", "nemotron_h", "gpt_oss", "glm4_moe_lite")


def on_kernels(op):
    """The interpreter is slow, so only the experts need run in it: their reference waits for the device."""

    def interpreted(*args, **kwargs):
        with patch.object(ops, "uses_triton", lambda _: True):
            return op(*args, **kwargs)

    return interpreted


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    """The number of tokens in each forward that is replayed, recomputation included."""
    if DEVICE.type == "cpu":
        from support.tape import Tape

        monkeypatch.setattr(piecewise, "GraphCapturer", Tape)
        monkeypatch.setattr(ops, "fused_moe", on_kernels(ops.fused_moe))
        monkeypatch.setattr(ops, "has_graphs", lambda _: True)
        monkeypatch.setattr(ops, "kernel_device_info", lambda _: DEVICE_INFO)
        monkeypatch.setattr(ops, "_gemm_dispatcher", ops._gemm_dispatcher.__wrapped__)
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (8, 16))
    counts = []
    replay = segments.GraphSegments.replay_forward

    def counted(self, inputs, *args, **kwargs):
        counts.append(inputs[0].shape[1])
        return replay(self, inputs, *args, **kwargs)

    monkeypatch.setattr(segments.GraphSegments, "replay_forward", counted)
    return counts


def checkpointed(family="qwen3_moe", config=None, **changes):
    models = pair(tiny(family, **changes), config)
    for model in models:
        model.train().activation_checkpointing_enable()
    return *models, piecewise.PiecewiseGraphRunner(training=True)


def default_targets():
    return LoraConfig(r=2, lora_alpha=3, init_lora_weights=False)


def loss_of(model, *lengths, runner=None, **options):
    """The loss of a packed batch, with `runner` in place of the layers' forward."""
    ids = pad_sequence(list(map(torch.tensor, token_lists(*lengths))), batch_first=True).to(DEVICE)
    inputs = {"input_ids": ids, "attention_mask": ids > 0}
    labels = (ids - 1).masked_fill(ids == 0, IGNORE_INDEX)
    scores = score_tokens(base_model(model), inputs, labels, ScoringOptions(layer_runner=runner, **options))
    return scores.logprobs.sum() / sum(lengths) + (scores.aux_loss or 0)


def stock_loss_of(model, *lengths):
    total = 0
    for row in token_lists(*lengths):
        ids = torch.tensor([row], device=DEVICE)
        total += model(input_ids=ids, use_cache=False).logits.log_softmax(-1).gather(2, ids[..., None] - 1).sum()
    return total / sum(lengths)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters() if weight.requires_grad]


def check_against_stock(ours, stock, runner, *lengths):
    got = gradients(ours, loss_of(ours, *lengths, runner=runner))
    torch.testing.assert_close(got, gradients(stock, stock_loss_of(stock, *lengths)), atol=2e-5, rtol=1e-3)


def num_capturable(model):
    return sum(map(is_capturable, decoder_layers(base_model(model))))


def each_family(families, quick_on_cpu):
    """The interpreter and the compiler are both slow, so most families wait for the slow tests."""
    quick = [quick_on_cpu] if DEVICE.type == "cpu" else DISTINCT_FAMILIES
    cases = [pytest.param(family, marks=[] if family in quick else [pytest.mark.slow]) for family in families]
    return pytest.mark.parametrize("family", cases)


@each_family([family for family in FAMILIES if SPECS[family].piecewise_graphs], "nemotron_h")
def test_loss_and_gradients_equal_stock(family, replayed):
    ours, stock, runner = checkpointed(family, default_targets())
    check_against_stock(ours, stock, runner, 4, 3)
    assert replayed == [7] * 2 * num_capturable(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", *DISTINCT_FAMILIES])
def test_the_bare_base_is_replayed_between_a_forward_and_its_backward(family, replayed):
    ours, stock, runner = checkpointed(family, default_targets())
    loss = loss_of(ours, 4, 3, runner=runner)
    with torch.no_grad(), ours.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(loss_of(ours, 5, runner=runner), stock_loss_of(stock, 5), atol=2e-5, rtol=1e-3)
    wanted = gradients(stock, stock_loss_of(stock, 4, 3))
    torch.testing.assert_close(gradients(ours, loss), wanted, atol=2e-5, rtol=1e-3)
    assert replayed == [count for count in (7, 5, 7) for _ in range(num_capturable(ours))]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "glm4_moe_lite"])
def test_every_kernel_can_be_replayed(family, replayed, monkeypatch):
    ours, stock, runner = checkpointed(family, default_targets(), num_hidden_layers=2)
    probe(base_model(ours))
    monkeypatch.setattr(ops, "uses_triton", lambda _: True)
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (3,))
    check_against_stock(ours, stock, runner, 2)
    assert replayed == [2] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "Qwen3-VL-30B-A3B-Instruct"])
def test_a_multimodal_wrappers_layers_are_replayed(name, tmp_path, replayed):
    write_published(name, tmp_path)
    model = load_model(str(tmp_path), lora(target_parameters=None), dtype=torch.float32)
    model.train().activation_checkpointing_enable()
    runner = piecewise.PiecewiseGraphRunner(training=True)
    got, wanted = (gradients(model, loss_of(model, 3, runner=used)) for used in (runner, None))
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-3)
    assert replayed == [3] * 2 * num_capturable(model)


def test_graphs_are_replayed_as_sizes_and_weights_change(replayed):
    ours, stock, runner = checkpointed(config=lora(target_modules=["k_proj", "o_proj"]))
    for lengths in ((4, 4), (5,)):
        check_against_stock(ours, stock, runner, *lengths)
        for model in (ours, stock):
            torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert replayed == [8] * 4 + [5] * 4


@pytest.mark.parametrize(
    ("family", "changes", "num_skipped"),
    [
        ("qwen3_moe", {}, 1),
        ("gemma4_text", {"layer_types": ["full_attention"]}, 0),
        ("nemotron_h", {"layers_block_type": ["moe", "attention"], "moe_latent_size": 32}, 0),
    ],
)
def test_recomputation_skips_the_experts_output_only_if_backward_does_not_read_it(family, changes, num_skipped):
    targets = ["fc2_latent_proj" if "moe_latent_size" in changes else "o_proj"]
    config = lora(target_modules=targets, target_parameters=["experts.down_proj"])
    depth = len(changes.get("layers_block_type", "1"))
    ours, stock, runner = checkpointed(family, config, num_hidden_layers=depth, **changes)
    check_against_stock(ours, stock, runner, 2)
    [segments] = runner.layers[decoder_layers(base_model(ours))[0]][-1].graphs.values()
    assert len(segments.forward) - segments.num_recomputed == num_skipped


def test_a_layers_own_input_gets_its_gradient(replayed):
    config = lora(target_modules=["per_layer_model_projection", "q_proj"], target_parameters=None)
    ours, stock, runner = checkpointed("gemma4_text", config, hidden_size_per_layer_input=16, enable_moe_block=False)
    check_against_stock(ours, stock, runner, 3)
    assert replayed == [3] * 4


def test_several_splitting_ops_in_a_layer_with_outputs_of_other_shapes_and_types(replayed):
    ours, _, runner = checkpointed("llama", lora(target_parameters=None), num_hidden_layers=1)
    [layer] = decoder_layers(base_model(ours))

    def body(layer, hidden_states, position_ids, **kwargs):
        recurrence = current_batch().recurrence
        counts = recurrence(lambda ids: ids.cumsum(0), position_ids[0])
        x = layer.self_attn(hidden_states, **kwargs)[0][0]
        sums = recurrence(lambda used, unused: used.cumsum(0)[:, None], x[:, :32], x[:, 32:])
        return (x * counts[:, None] + sums.repeat(1, 2, 1).flatten(1))[None]

    set_layer_body(layer, body)
    ids = torch.tensor(token_lists(5), device=DEVICE)
    results = []
    for used in (runner, None):
        batch = ForwardBatch(
            lambda module, query, key, value, options: query * value.cumsum(0).repeat(1, 2, 1),
            lambda op, *inputs: op(*inputs),
            layer_runner=used,
        )
        hidden = run_backbone(base_model(ours), batch, input_ids=ids).last_hidden_state
        results.append(gradients(ours, hidden[..., ::2].sum()))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert replayed == [5] * 2


def test_a_trained_weight_inside_a_splitting_op_keeps_its_gradient_and_says_why(replayed, caplog):
    ours, _, runner = checkpointed("llama", lora(target_parameters=None), num_hidden_layers=1)
    weight = torch.ones(16, device=DEVICE, requires_grad=True)
    batch = ForwardBatch(lambda module, query, *_: query * weight, layer_runner=runner)
    ids = torch.tensor(token_lists(3), device=DEVICE)
    run_backbone(base_model(ours), batch, input_ids=ids).last_hidden_state[..., 0].sum().backward()
    assert weight.grad.all() and not replayed
    assert "attention or recurrence reads a trained weight" in caplog.text


def test_several_forwards_before_one_backward_of_which_one_is_too_large(replayed, monkeypatch):
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (4, 8))
    ours, stock, runner = checkpointed(num_hidden_layers=1)
    got = gradients(ours, sum(loss_of(ours, length, runner=runner) for length in (3, 9, 6, 2)))
    wanted = gradients(stock, sum(stock_loss_of(stock, length) for length in (3, 9, 6, 2)))
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-4)
    assert replayed == [3, 6, 2, 2, 6, 3]


def test_a_change_of_scale_or_a_broken_step_leaves_nothing_behind(replayed):
    ours, stock, runner = checkpointed(num_hidden_layers=1)
    probe(base_model(ours))
    with ours.get_input_embeddings().register_forward_hook(lambda module, ids, output: output * torch.nan):
        loss_of(ours, 8, runner=runner).backward()
    for _ in range(2):
        check_against_stock(ours, stock, runner, 5)
        for module in (*ours.modules(), *stock.modules()):
            if hasattr(module, "scale_layer"):
                module.scale_layer(2)
    assert replayed == [8] * 2 + [5] * 4


def test_backward_frees_each_layers_input_as_it_goes(replayed):
    ours, _, runner = checkpointed(num_hidden_layers=3)
    inputs = []
    alive = []

    def watch(_, args):
        inputs.append(StorageWeakRef(args[0].untyped_storage()))
        if len(inputs) == 2:
            args[0].register_hook(lambda _: alive.append(not inputs[2].expired()))

    probe(base_model(ours))
    for layer in base_model(ours).model.layers:
        layer.register_forward_pre_hook(watch)
    loss_of(ours, 3, runner=runner).backward()
    assert len(replayed) == 6
    assert alive == [False]
    assert not any(buffer.requires_grad for buffer in runner.static.buffers.values())


def test_a_capture_lets_go_of_what_it_wrote_without_the_garbage_collector(monkeypatch):
    written = []

    class Capturer:
        def __init__(self, device):
            self.capture = partial(nullcontext, lambda last=False: lambda: None)

        def weak_view(self, tensor):
            written.append(StorageWeakRef(tensor.untyped_storage()))
            return tensor.clone()

    monkeypatch.setattr(piecewise, "GraphCapturer", Capturer)
    if DEVICE.type == "cpu":  # Triton's interpreter keeps a launch's tensors in a cycle, and the ids are an output.
        fused_moe = ops.fused_moe
        monkeypatch.setattr(ops, "fused_moe", lambda x, ids, *rest: fused_moe(x, ids.clone(), *rest))
    ours, _, runner = checkpointed("qwen3_next", lora(target_parameters=None), mlp_only_layers=[1])
    gc.disable()
    try:
        loss_of(ours, 3, runner=runner)
        alive = {each.cdata for each in written if not each.expired()}
    finally:
        gc.enable()
    static = {StorageWeakRef(buffer.untyped_storage()).cdata for buffer in runner.static.buffers.values()}
    assert written and alive <= static


def test_packed_rows_on_given_routes(replayed):
    ours, _, runner = checkpointed()
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 10, 0]], device=DEVICE)
    routes = [torch.rand(length, 2, 4).topk(2).indices.byte() for length in (4, 3)]

    def results(layer_runner):
        options = ScoringOptions(
            routes=routes, with_aux_loss=True, with_routing_metrics=True, layer_runner=layer_runner
        )
        scores = score_completions(base_model(ours), ids, ids > 0, 2, options)
        return *scores.routing, gradients(ours, scores.logprobs.sum() + scores.aux_loss)

    got = results(runner)
    torch.testing.assert_close(got, results(None), atol=2e-5, rtol=1e-4)
    assert replayed == [7] * 4
    assert got[0] > 0


@each_family(DISTINCT_FAMILIES, "qwen3_5_moe_text")
def test_prefill_leaves_the_keys_and_states_that_stock_goes_on_from(family, replayed, monkeypatch):
    monkeypatch.setattr(ops, "has_graphs", lambda found: found.type == "cuda")
    ours, stock = pair(tiny(family), default_targets())
    sequences = [Sequence(tuple(prompt), 0, 1) for prompt in token_lists(4, 5)]
    complete(ours, sequences, SamplingParams(), prefill_runner=piecewise.PiecewiseGraphRunner(training=False))
    for prompt, sequence in zip(token_lists(4, 5), sequences, strict=True):
        wanted = forward_logprobs(stock, prompt, sequence.output_ids)
        assert sequence.logprobs == pytest.approx(wanted.tolist(), abs=2e-4)
    assert sum(replayed) == 7 * num_capturable(ours)


def test_prefill_sees_each_step(replayed, monkeypatch):
    monkeypatch.setattr(ops, "has_graphs", lambda found: found.type == "cuda")
    model, runner = load_model(tiny(num_hidden_layers=1), lora()), piecewise.PiecewiseGraphRunner(training=False)
    for lengths in ((4, 5), (6,)):
        rows = [[Sequence(tuple(prompt), 0, 1) for prompt in token_lists(*lengths)] for _ in range(2)]
        for some, used in zip(rows, (runner, None), strict=True):
            complete(model, some, SamplingParams(), record_routes=True, prefill_runner=used)
        for got, wanted in zip(*rows, strict=True):
            assert got.output_ids == wanted.output_ids and got.logprobs == pytest.approx(wanted.logprobs, abs=1e-5)
            assert torch.equal(torch.cat(got.routes), torch.cat(wanted.routes))
        for weight in model.parameters():
            weight.data *= 1 + weight.requires_grad
    assert replayed == [7, 5]


@each_family(DISTINCT_FAMILIES, "qwen3_5_moe_text")
def test_generate_keeps_its_prefill_graphs_until_the_model_goes(family, replayed, monkeypatch):
    if DEVICE.type == "cpu":  # The tape stands in for piecewise graphs alone.
        runner = session.ModelRunner
        monkeypatch.setattr(session, "ModelRunner", lambda *arguments: runner(*arguments[:-1], use_graphs=False))
    monkeypatch.setattr(session, "free_memory", lambda _: 2**34)
    ours, stock = pair(tiny(family), default_targets())
    runner_class = piecewise.PiecewiseGraphRunner
    captures = []
    capture = runner_class._capture
    monkeypatch.setattr(runner_class, "_capture", lambda *arguments: captures.append(1) or capture(*arguments))
    for prompt in token_lists(6, 4):
        output = generate(ours, [prompt], max_new_tokens=1)
        wanted = forward_logprobs(stock, prompt, output.completion_ids[0])
        assert output.logprobs[0] == pytest.approx(wanted.tolist(), abs=2e-4)
    assert len(replayed) == 2 * len(captures) == 2 * num_capturable(ours)
    alive = weakref.ref(base_model(ours))
    del ours
    gc.collect()
    assert alive() is None


def test_generate_prefills_eagerly_when_memory_is_short_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(session, "free_memory", lambda _: 2**32)
    assert session.kept_prefill_runner(load_model(tiny(), lora())) is None
    assert "prefill does not run from CUDA graphs" in caplog.text


def hook(model):
    base_model(model).model.layers[0].mlp.register_forward_hook(lambda *_: None)


def train_sinks(model):
    base_model(model).model.layers[0].self_attn.sinks.requires_grad_()


def own_forward(model):
    block = base_model(model).model.layers[0].mlp
    block.forward = partial(lambda x: type(block).forward(block, x))


@pytest.mark.parametrize(
    ("changes", "change", "reason"),
    [
        ({}, hook, "hooks"),
        ({}, own_forward, "not known"),
        ({"attention_dropout": 0.1}, None, "dropout"),
        ({"family": "mixtral", "router_jitter_noise": 0.1}, None, "jitter"),
        ({"hidden_act": "tanh"}, None, "experts"),
        ({}, lambda model: model.activation_checkpointing_disable(), "checkpointing"),
        ({}, lambda model: setattr(model.get_input_embeddings(), "neftune_noise_alpha", 1.0), "not packed"),
        ({}, lambda model: base_model(model).model.layers[0].mlp.requires_grad_(), "besides the adapters"),
        ({"family": "gpt_oss"}, train_sinks, "besides the adapters"),
        ({"config": lora(use_dora=True, target_parameters=None)}, None, "plain LoRA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_graph_cannot_do_runs_eagerly_and_says_why(changes, change, reason, replayed, caplog):
    ours, _, runner = checkpointed(num_hidden_layers=1, **changes)
    if change:
        change(ours)
    results = []
    for used in (runner, None):
        torch.manual_seed(0)
        results.append(gradients(ours, loss_of(ours, 3, runner=used)))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)
    assert not replayed
    assert any("CUDA graphs" in line and reason in line for line in caplog.messages)


def test_layers_that_share_keys_and_values_run_eagerly_and_say_why(replayed, caplog):
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    config = lora(target_parameters=None)
    ours, _, runner = checkpointed("gemma4_text", config, enable_moe_block=False, **layers)
    batch = ForwardBatch(lambda module, query, key, value, options: query * value, layer_runner=runner)
    run_backbone(base_model(ours), batch, input_ids=torch.tensor(token_lists(3), device=DEVICE))
    assert not replayed and "they share keys and values" in caplog.text


def test_fp32_weights_under_autocast_are_not_blamed_on_the_adapter(replayed, caplog):
    ours, _, runner = checkpointed(num_hidden_layers=1)
    with torch.autocast(DEVICE.type, torch.float16):
        loss_of(ours, 2, runner=runner)
    assert not replayed and "autocast changes their dtype" in caplog.text


def sft(folder, **options):
    options = {"max_steps": 1, "per_device_train_batch_size": 1, "pad_to_multiple_of": None, **options}
    config = SFTConfig(**settings(folder, **options))
    return SFTTrainer(tiny(num_hidden_layers=1), config, None, exchanges(1), None, tokenizer(), peft_config=lora())


def test_the_trainer_replays_unless_told_not_to_or_short_of_room(tmp_path, replayed, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "MIN_FREE_FOR_GRAPHS", 0)
    sft(tmp_path).train()
    assert len(replayed) == 2
    sft(tmp_path, layer_graphs=False).train()
    monkeypatch.setattr(graphs, "MIN_FREE_FOR_GRAPHS", 2**50)
    sft(tmp_path).train()
    assert len(replayed) == 2 and "is left beside the weights" in caplog.text


@pytest.mark.parametrize("name", SHAPES)
def test_the_benchmarks_models_are_graphed_at_a_micro_batch_of_5120_tokens(name):
    model = build(name, layers=6, device="meta")
    apply_fast_paths(model)
    limits = [piecewise.MAX_MULTIPLY_ADDS / piecewise._active_weights(layer) for layer in decoder_layers(model)]
    assert 5248 <= min(limits) < 20_000


@pytest.mark.parametrize(("rows", "prompt", "completion"), [(16, 512, 256), (8, 1024, 256), (8, 1024, 1024)])
def test_groups_of_round_lengths_are_hardly_padded(rows, prompt, completion):
    ids = (torch.arange(rows) // 8)[:, None].expand(-1, prompt + completion).contiguous()
    columns = torch.arange(prompt + completion).expand_as(ids)
    scored = (columns >= prompt - 1) & (columns < prompt + completion - 1)
    num_tokens = len(packed_layout(ids, columns >= 0, scored, columns == 0).sources)
    assert min(size for size in CAPTURE_SIZES if size >= num_tokens) < 1.05 * num_tokens


@pytest.mark.parametrize(("free_gib", "expected"), [(2.9, (False, False)), (3.7, (True, False)), (8.1, (True, True))])
def test_a_small_card_has_graphs_for_the_update_before_prefill(free_gib, expected, tmp_path, replayed, monkeypatch):
    monkeypatch.setattr(graphs, "free_memory", lambda _: int(free_gib * 2**30))
    trainer = sft(tmp_path)
    runners = trainer.layer_graphs
    runners.start(trainer.args, trainer.model, None, is_sharded=False)
    assert (runners.update is not None, runners.prefill is not None) == expected
    assert runners.update is None or runners.update.max_tokens >= 5248


def test_graphs_serve_only_the_sizes_that_the_free_memory_allows(tmp_path, replayed, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_FREE_FOR_GRAPHS", 0)
    monkeypatch.setattr(graphs, "MIN_FREE_PER_TOKEN", 2**30)
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (16,))
    for free_gib, count in ((16, 0), (17, 2)):
        monkeypatch.setattr(graphs, "free_memory", lambda _, free=free_gib * 2**30: free)
        sft(tmp_path).train()
        assert len(replayed) == count


def test_a_replayed_layer_saves_its_input_on_the_host(replayed, monkeypatch):
    ours, stock, runner = checkpointed("llama", lora(target_parameters=None))
    layers = decoder_layers(base_model(ours))
    offload_inputs_from(layers, 0)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # A CPU tensor would be its own copy.
    check_against_stock(ours, stock, runner, 3, 4)
    inputs = []
    layers[-1].register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    replayed.clear()
    loss = loss_of(ours, 3, 4, runner=runner)
    assert loss.requires_grad and len(replayed) == len(layers) and inputs[0].expired()


def test_a_large_batch_takes_the_graphs_memory_only_if_it_is_short(monkeypatch):
    ours, _, runner = checkpointed(num_hidden_layers=1)
    loss_of(ours, 3, runner=runner)
    for free, kept in ((2**40, True), (2**20, False)):
        monkeypatch.setattr(piecewise, "free_memory", lambda _, free=free: free)
        loss_of(ours, 17, runner=runner)
        assert bool(runner.capturer) == kept


@pytest.mark.parametrize(("free", "kept"), [(2**40, True), (2**32, False)])
def test_a_larger_size_leaves_the_smaller_graphs_unless_memory_is_short(free, kept, monkeypatch):
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (3, 5))
    monkeypatch.setattr(piecewise, "free_memory", lambda _: free)
    ours, stock, runner = checkpointed("llama", lora(target_parameters=None))
    check_against_stock(ours, stock, runner, 3)
    graphs = runner.layers[decoder_layers(base_model(ours))[0]][-1].graphs
    [(key, smaller)] = graphs.items()
    for length in (5, 2, 4):
        check_against_stock(ours, stock, runner, length)
    assert len(graphs) == 2 and (graphs[key] is smaller) == kept


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_real_widths_equal_the_eager_layers_and_share_their_memory(format, replayed, monkeypatch):
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (512, 1024))
    widths = {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 256, "num_hidden_layers": 6}
    widths["num_experts_per_tok"] = 4  # All of them, so that no rounding flips a choice.
    model = load_model(tiny(dtype=torch.bfloat16, initializer_range=0.02, **widths), lora(r=16), weight_format=format)
    model.train().activation_checkpointing_enable()
    runner = piecewise.PiecewiseGraphRunner(training=True)
    for lengths in ((500, 499), (300,), (290, 290, 289)):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, *lengths, runner=runner, with_aux_loss=True)
        got, wanted = gradients(model, loss), gradients(model, loss_of(model, *lengths, with_aux_loss=True))
        assert max(map(relative_error, [got[0], *got[1]], [wanted[0], *wanted[1]])) < 3e-2
    assert len(replayed) == 36
    assert 0 < runner.capturer.reserved_bytes < 2**27
    assert runner.capturer in memory.graph_pools
    pools = len(memory.graph_pools)
    del runner, loss
    gc.collect()
    assert len(memory.graph_pools) < pools


@pytest.mark.gpu
def test_grpo_trains_the_same_with_and_without(tmp_path, replayed, monkeypatch):
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (32, 64, 128))
    results = []
    for on in (True, False):
        options = {"num_generations": 2, "max_completion_length": 8, "optim": "sgd", "beta": 0.1, "layer_graphs": on}
        config = GRPOConfig(**settings(tmp_path, **options))
        trainer = GRPOTrainer(tiny(), even_share, config, prompts(), None, tokenizer(), peft_config=lora())
        trainer.train()
        results.append((logged(trainer, "grad_norm"), logged(trainer, "reward"), adapter_weights(trainer.model)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert len(replayed) == 3 * 2 * 4  # In each step and layer: prefill, reference, forward and recomputation.


@pytest.mark.parametrize(
    ("method", "from_adapter", "num_replays", "num_captures"),
    [
        ("DPO", False, 3, 2),
        pytest.param("DPO", True, 3, 2, marks=pytest.mark.slow),
        pytest.param("KTO", False, 5, 3, marks=pytest.mark.slow),
    ],
)
def test_preferences_train_the_same_with_and_without(
    method, from_adapter, num_replays, num_captures, tmp_path, replayed, monkeypatch
):
    """The reference, with another adapter or none, is replayed between the policy's forward and its recomputation."""
    monkeypatch.setattr(piecewise, "CAPTURE_SIZES", (24,))
    monkeypatch.setattr(graphs, "MIN_FREE_FOR_GRAPHS", 0)
    runner = piecewise.PiecewiseGraphRunner
    rows = pairs(2).map(lambda row: {"prompt": row["prompt"][:3].strip()})
    options = {"per_device_train_batch_size": 1 if method == "DPO" else 2, "max_steps": 2}
    results = []
    with patch.object(runner, "_capture", autospec=True, side_effect=runner._capture) as capture:
        for on in (True, False):
            model = load_model(tiny(num_hidden_layers=1), lora() if from_adapter else None)
            arguments = {} if from_adapter else {"peft_config": lora()}
            trainer = make_trainer(method, tmp_path, model, rows=rows, arguments=arguments, layer_graphs=on, **options)
            results.append(run(trainer))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert len(replayed) == 2 * num_replays and capture.call_count == num_captures
