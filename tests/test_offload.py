"""`cpu_offload`: what moves to the host, when, and that no result changes. On a GPU, both kinds of graph are on."""

import json
from functools import partial

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from support.runs import EVERY_STEP, At, fail, finished, grpo, sft
from support.tiny import DEVICE, logged, lora, tiny, token_lists
from torch.multiprocessing.reductions import StorageWeakRef

from trainer_ext import SFTConfig, load_model
from trainer_ext.cuda_graphs.segments import GraphSegments
from trainer_ext.layers.host_embedding import OffloadedEmbedding
from trainer_ext.layers.recompute import checkpointed_layers, offload_inputs_from
from trainer_ext.memory import offloader, optimizer_state
from trainer_ext.memory.estimate import CONTEXT_BYTES, activation_bytes
from trainer_ext.memory.plan import OFFLOAD_CHOICES
from trainer_ext.models.inspection import base_model
from trainer_ext.platforms.memory import ALLOCATOR_VARIABLES, may_configure_allocator
from trainer_ext.rollout.model_runner import ModelRunner
from trainer_ext.trainers import graphs, offload

ALL = list(OFFLOAD_CHOICES)
CHECKPOINTED = {"activation_checkpointing": True, "weight_decay": 0.1}
# A GPU's attention may sum its gradients in any order, and Adam scales up the noise in a gradient near zero.
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0 if DEVICE.type == "cpu" else 1e-4)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(optimizer_state, "CHUNK_VALUES", 1000)


def on_host(trainer):
    """Return the parts that the run is offloading now."""
    return set(trainer._offloader.offloaded) if trainer._offloader else set()


def watched(trainer, event="on_step_end", step=2, look=on_host):
    seen = []
    trainer.add_callback(At(event, step, lambda: seen.append(look(trainer))))
    return seen


def devices(trainer):
    moments = [value for state in trainer.optimizer.state.values() for key, value in state.items() if key != "step"]
    return {
        "embeddings": trainer.model.get_input_embeddings().weight.device.type,
        "optimizer": {moment.device.type for moment in moments},
        "model": trainer.model.device.type,
    }


def test_grpo_is_the_same_with_each_part_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_FREE_FOR_GRAPHS", 0)
    ran = set()
    for owner, name in ((GraphSegments, "replay_backward"), (ModelRunner, "_decode_and_capture")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, m=method, **kwargs: (ran.add(m), m(*args, **kwargs))[1])
    results = []
    for parts in ([], *([part] for part in ALL if DEVICE.type != "cpu"), ALL):
        ran.clear()
        options = {"cpu_offload": parts, "max_steps": 2, "adam_epsilon": 1e-3, **CHECKPOINTED}
        trainer = grpo(tmp_path, model=tiny(), **options)
        seen = watched(trainer, look=lambda trainer: (on_host(trainer), devices(trainer)))
        results.append((finished(trainer), logged(trainer, "reward"), logged(trainer, "grad_norm")))
        place = {part: "cpu" if part in parts else DEVICE.type for part in ALL}
        expected = {"embeddings": place["embeddings"], "optimizer": {place["optimizer"]}, "model": DEVICE.type}
        assert seen == [(set(parts), expected)]
        assert len(ran) == (2 if DEVICE.type == "cuda" else 0)
        assert_same(results[-1], results[0])
    assert all(results[0][2])


def test_a_run_that_becomes_short_between_two_rollouts_is_the_same(tmp_path, free):
    """The first rollout's decode graphs hold the address that the embeddings had."""
    options = {"adam_epsilon": 1e-3, **CHECKPOINTED}
    roomy = grpo(tmp_path, model=tiny(), **options)
    expected = finished(roomy), logged(roomy, "reward")
    short = grpo(tmp_path, model=tiny(), **options)
    short.add_callback(At("on_step_end", 1, lambda: free.update(bytes=0)))
    before, after = watched(short, step=1), watched(short, step=3)
    assert_same((finished(short), logged(short, "reward")), expected)
    assert (before, after) == ([set()], [set(ALL)])


@pytest.mark.parametrize("optim", [pytest.param("adamw_torch", marks=pytest.mark.slow), "adamw_torch_fused"])
def test_checkpoints_are_the_same_and_resume_either_way(optim, tmp_path):
    def trainer(name, parts):
        options = {"optim": optim, "adam_epsilon": 1e-3, "max_steps": 2, **CHECKPOINTED, **EVERY_STEP}
        return sft(tmp_path / name, cpu_offload=parts, **options)

    def contents(name):
        folder = tmp_path / name / "checkpoint-2"
        state = torch.load(folder / "optimizer.pt", "cpu")
        flos = json.loads((folder / "trainer_state.json").read_text())["total_flos"]
        files = sorted(path.name for path in folder.iterdir())
        return (load_file(folder / "adapter_model.safetensors"), state["state"]), (files, state["param_groups"], flos)

    trainer("plain", []).train()
    trainer("offloaded", ALL).train()
    trainer("to_plain", []).train(tmp_path / "offloaded/checkpoint-1")
    resumed = trainer("to_offloaded", ALL)
    seen = watched(resumed, "on_step_begin", 1, devices)
    resumed.train(tmp_path / "plain/checkpoint-1")
    assert seen[0]["optimizer"] == {"cpu"}
    tensors, rest = contents("plain")
    for name in ("offloaded", "to_plain", "to_offloaded"):
        assert_same(contents(name)[0], tensors)
        assert contents(name)[1] == rest


def test_the_optimizer_has_only_a_chunk_of_its_state_on_the_device(monkeypatch):
    weights = [torch.nn.Parameter(torch.ones(size, device=DEVICE)) for size in (600, 300, 200, 1500, 5)]
    optimizer = torch.optim.AdamW([{"params": weights[:4]}, {"params": weights[4:]}])
    optimizer_state.allow_offload(optimizer)
    optimizer_state.offload_state(optimizer)
    for weight in weights[:4]:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    held = [0]

    def counted(move, sign, moment, weight):
        held.append(held[-1] + sign * moment.numel())
        return move(moment, weight)

    for name, sign in (("_to_device", 1), ("_to_host", -1)):
        monkeypatch.setattr(optimizer_state, name, partial(counted, getattr(optimizer_state, name), sign))
    optimizer.step()
    assert (max(held), held[-1], held.count(0)) == (2 * 1500, 0, 4)
    assert [state["step"].item() for state in optimizer.state.values()] == [2] * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen4_moe_text"])
def test_a_layers_input_is_freed_only_in_a_forward_that_is_long_enough(family):
    model = load_model(tiny(family), lora(target_modules=["o_proj"])).train()
    model.activation_checkpointing_enable()
    layers = checkpointed_layers(model)
    inputs = []
    layers[-1].register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    ids = torch.tensor(token_lists(9), device=DEVICE)
    gradients = []
    for tokens, freed in ((10, False), (9, True)):
        offload_inputs_from(layers, tokens)
        with pytest.MonkeyPatch.context() as patch:
            if DEVICE.type == "cpu":
                patch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # A CPU tensor would be its own copy.
            loss = model(ids, labels=ids, use_cache=False).loss
        assert inputs[-1].expired() == freed
        gradients.append(torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad]))
    assert_same(*gradients)


@pytest.fixture
def free(monkeypatch):
    """The free bytes of the GPU and of the host, as the trainer is told them."""
    memory = {"bytes": 2**40, "host": 2**40}
    monkeypatch.setattr(offload, "has_own_memory", lambda _: True)
    monkeypatch.setattr(offloader, "HOST", "host")
    monkeypatch.setattr(offloader, "free_memory", lambda device: memory["host" if device == "host" else "bytes"])
    monkeypatch.setattr(offloader, "reserved_by_graphs", lambda _: 0)
    monkeypatch.setattr(offloader, "may_configure_allocator", lambda _: True)
    monkeypatch.setattr(offloader, "set_expandable_segments", memory.setdefault("expandable", []).append)
    return memory


@pytest.mark.parametrize("count", range(4))
def test_it_offloads_as_little_as_the_estimate_allows_and_says_so_once(count, tmp_path, free, caplog):
    rows = Dataset.from_dict({"input_ids": token_lists(8, 8)})
    trainer = sft(tmp_path, rows=rows, max_steps=2, **CHECKPOINTED)
    trained = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    table = trainer.model.get_input_embeddings().weight.nbytes
    saved_inputs, workspace = activation_bytes(base_model(trainer.model), 16)
    needed = 3 * trained + saved_inputs + workspace + CONTEXT_BYTES
    free["bytes"] = needed - [0, table, table + 2 * trained, table + 2 * trained + 1][count]
    embedding = trainer.model.get_input_embeddings()
    # Stands in for the allocator: the table's bytes become free when it leaves.
    offload_embedding = offloader.offload_embedding

    def leaving(module):
        free["bytes"] += table
        return offload_embedding(module)

    seen = watched(trainer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offloader, "offload_embedding", leaving)
        trainer.train()
    assert seen == [set(ALL[:count])]
    assert sum("GPU memory is short" in message for message in caplog.messages) == count
    assert type(embedding) is torch.nn.Embedding and embedding.weight.nbytes == table


@pytest.mark.parametrize(("spare", "settings"), [(0, []), (-1, [True, False])])
def test_segments_are_expandable_only_while_offloading_is_not_enough(spare, settings, tmp_path, free):
    rows = Dataset.from_dict({"input_ids": token_lists(8, 8)})
    trainer = sft(tmp_path, rows=rows, model=tiny(tie_word_embeddings=True), max_steps=2, **CHECKPOINTED)
    gradients = sum(weight.nbytes for weight in trainer.model.parameters() if weight.requires_grad)
    free["bytes"] = gradients + activation_bytes(base_model(trainer.model), 16).workspace + CONTEXT_BYTES + spare
    seen = watched(trainer, look=lambda trainer: (on_host(trainer), list(free["expandable"])))
    trainer.train()
    assert seen == [({"optimizer", "activations"}, settings[:1])]
    assert free["expandable"] == settings


@pytest.mark.parametrize("variable", [None, *ALLOCATOR_VARIABLES])
def test_the_users_allocator_options_are_left_alone(variable, monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.setenv(name, "max_split_size_mb:128" if name == variable else "")
    assert may_configure_allocator(torch.device("cuda")) == (variable is None)


def test_nothing_moves_if_it_is_turned_off_or_the_host_is_full(tmp_path, free, caplog):
    free["bytes"] = 0
    for options, host in (({"cpu_offload": []}, 2**40), ({}, 0)):
        free["host"] = host
        trainer = sft(tmp_path, max_steps=1, **options, **CHECKPOINTED)
        seen = watched(trainer, step=1)
        trainer.train()
        assert seen == [set()]
    assert "the host has no room for the optimizer's state" in caplog.text


@pytest.mark.parametrize(
    ("options", "part", "reason"),
    [
        ({"model": partial(tiny, tie_word_embeddings=True)}, "embeddings", "the LM head is tied"),
        ({"adapter": None}, "embeddings", "they are trained"),
        ({"adapter": partial(lora, modules_to_save=["embed_tokens"])}, "embeddings", "they are trained"),
        ({"optim": "adafactor"}, "optimizer", "not torch's AdamW"),
        ({"activation_checkpointing": False}, "activations", "`activation_checkpointing` is off"),
    ],
)
def test_a_part_that_cannot_move_stays_and_the_log_says_why(options, part, reason, tmp_path, caplog):
    options = {**CHECKPOINTED, **options, "model": options.get("model", tiny)()}
    trainer = sft(tmp_path, cpu_offload=ALL, max_steps=1, **options)
    seen = watched(trainer, step=1)
    trainer.train()
    assert seen == [set(ALL) - {part}]
    assert [reason in record.message for record in caplog.records if "cannot move" in record.message] == [True]


def test_the_model_is_whole_during_a_run_and_ordinary_after_one_that_fails(tmp_path):
    trainer = sft(tmp_path, fail("on_step_end", 2, KeyError()), cpu_offload=ALL, **CHECKPOINTED)
    embedding = trainer.model.get_input_embeddings()
    parameter = embedding.weight
    table = parameter.detach().clone()
    keys = list(trainer.model.state_dict())

    def look(trainer):
        state = trainer.model.state_dict()
        trainer.model.load_state_dict(state)
        return type(embedding), list(state), torch.equal(state[keys[0]], table.cpu()), parameter.numel()

    seen = watched(trainer, step=1, look=look)
    with pytest.raises(KeyError):
        trainer.train()
    assert seen == [(OffloadedEmbedding, keys, True, 0)]
    assert embedding.weight is parameter and torch.equal(parameter, table)
    trainer = sft(tmp_path / "on", model=trainer.model, adapter=None, cpu_offload=ALL, **CHECKPOINTED)
    trainer.train()
    trainer.train()
    assert devices(trainer) == {"embeddings": DEVICE.type, "optimizer": {"cpu"}, "model": DEVICE.type}


def test_an_id_beyond_the_table_is_refused(tmp_path):
    rows = Dataset.from_dict({"input_ids": [[5, 1000, 6, 7]]})
    with pytest.raises(ValueError, match="outside the model's vocabulary"):
        sft(tmp_path, rows=rows, cpu_offload=["embeddings"]).train()


@pytest.mark.parametrize("value", ["optimizer", ["weights"], True])
def test_a_bad_setting_is_refused(value, tmp_path):
    with pytest.raises(ValueError, match="`cpu_offload` must be a list with any of embeddings"):
        SFTConfig(tmp_path, cpu_offload=value)


@pytest.mark.gpu
def test_an_allocator_cap_sets_it_off(tmp_path, monkeypatch):
    def is_expandable(_=None):
        return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]

    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    trainer = sft(tmp_path, max_steps=2, **CHECKPOINTED)
    expandable = watched(trainer, look=is_expandable)
    seen = watched(trainer, look=lambda trainer: (on_host(trainer), devices(trainer)))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / torch.cuda.mem_get_info()[1])
    try:
        trainer.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert seen == [(set(ALL), {"embeddings": "cpu", "optimizer": {"cpu"}, "model": "cuda"})]
    assert expandable == [True] and not is_expandable()
