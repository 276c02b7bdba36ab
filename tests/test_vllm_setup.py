"""What `use_vllm` accepts and refuses, and the options with which a colocated engine starts."""

import os
import sys
from dataclasses import replace
from functools import partial

import pytest
from peft import IA3Config, get_peft_model
from support import vllm_stand_in
from support.checkpoints import BLOCK_FP8, block_fp8, write
from support.tiny import logged, lora, saved, tiny
from support.vllm_stand_in import (
    StandIn,
    colocated_trainer,
    server_trainer,
    stand_in_installed,  # noqa: F401
    vllm_trainer,
)

from trainer_ext import load_model
from trainer_ext.errors import InputError
from trainer_ext.loading.origin import origin_of, set_origin
from trainer_ext.platforms import env
from trainer_ext.platforms.device import Device

IA3 = partial(IA3Config, target_modules=["v_proj"], feedforward_modules=[], task_type="CAUSAL_LM")
EXPERTS_PER_TOKEN = {"num_experts_per_tok": 3}


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "model")


def llm_of(trainer):
    return trainer.rollout_backend.vllm.llm


def assert_one_step_on_policy(trainer):
    trainer.train()
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3


@pytest.mark.parametrize("mode", ["server", "colocate"])
@pytest.mark.parametrize("given_as", ["name", "path", "model_init_kwargs"])
def test_a_run_continues_a_saved_adapter(tmp_path, base, mode, given_as):
    adapter = tmp_path / "adapter"
    load_model(base, lora()).save_pretrained(adapter)
    model = {"name": str(adapter), "path": adapter, "model_init_kwargs": base}[given_as]
    options = {"model_init_kwargs": {"adapter": str(adapter)}} if given_as == "model_init_kwargs" else {}
    with StandIn(tiny()) as server:
        options |= {"vllm_mode": mode, "vllm_server_base_url": server.url, "max_steps": 1}
        assert_one_step_on_policy(vllm_trainer(tmp_path / "run", model, adapter=None, **options))


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_a_saved_adapter_that_is_not_lora_is_refused(tmp_path, base, mode):
    get_peft_model(tiny(), IA3()).save_pretrained(tmp_path / "adapter")
    options = {"vllm_mode": mode, "model_init_kwargs": {"adapter": str(tmp_path / "adapter")}}
    with StandIn(tiny()) as server, pytest.raises(InputError, match="sends vLLM a LoRA adapter"):
        vllm_trainer(tmp_path / "run", base, adapter=None, vllm_server_base_url=server.url, **options)


@pytest.mark.parametrize("adapter", [None, IA3], ids=["none", "ia3"])
def test_a_run_without_lora_is_refused(tmp_path, base, adapter):
    with pytest.raises(InputError, match="sends vLLM a LoRA adapter"):
        colocated_trainer(tmp_path, base, adapter=adapter)


@pytest.mark.parametrize("changed_in", ["model_init_kwargs", "saved adapter"])
def test_the_engine_gets_the_changes_to_the_config(tmp_path, base, changed_in):
    if changed_in == "model_init_kwargs":
        trainer = colocated_trainer(tmp_path / "run", base, max_steps=1, model_init_kwargs=dict(EXPERTS_PER_TOKEN))
    else:
        load_model(base, lora(), **EXPERTS_PER_TOKEN).save_pretrained(tmp_path / "adapter")
        trainer = colocated_trainer(tmp_path / "run", str(tmp_path / "adapter"), adapter=None, max_steps=1)
    assert llm_of(trainer).options["hf_overrides"] == EXPERTS_PER_TOKEN
    assert_one_step_on_policy(trainer)


def test_the_engine_loads_the_recorded_folder_from_another_working_directory(tmp_path, base, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_model("model", lora())
    monkeypatch.chdir(tmp_path.parent)
    assert llm_of(colocated_trainer(tmp_path, model, adapter=None)).model_name == base


def test_the_engine_loads_the_recorded_revision(tmp_path, base):
    model = load_model(base, lora())
    origin = origin_of(model)
    set_origin(model, replace(origin, record=replace(origin.record, revision="c" * 40)))
    trainer = colocated_trainer(tmp_path, model, adapter=None, model_init_kwargs={"revision": "of-the-adapter"})
    assert llm_of(trainer).options["revision"] == "c" * 40


@pytest.mark.parametrize(("rank", "max_lora_rank"), [(2, 8), (8, 8), (257, 320)])
def test_max_lora_rank_is_the_next_that_vllm_supports(tmp_path, base, rank, max_lora_rank):
    assert llm_of(colocated_trainer(tmp_path, base, adapter=partial(lora, r=rank))).max_lora_rank == max_lora_rank


def test_a_lora_rank_that_vllm_does_not_support_is_refused(tmp_path, base):
    with pytest.raises(InputError, match="ranks up to 512, and this adapter has 513"):
        colocated_trainer(tmp_path, base, adapter=partial(lora, r=513))


def test_the_engine_is_sized_for_one_generation_batch(tmp_path, base):
    options = llm_of(colocated_trainer(tmp_path, base)).options
    assert (options["max_num_seqs"], options["max_num_batched_tokens"]) == (4, 4096)


def test_the_launcher_variables_are_set_only_while_the_engine_starts(tmp_path, base):
    assert llm_of(colocated_trainer(tmp_path, base)).environment["RANK"] == "0"
    assert "RANK" not in os.environ


def test_the_safe_defaults_follow_the_checkpoint_and_precede_the_engine(tmp_path, monkeypatch, caplog):
    """The trainer dequantizes the weights, and vLLM still runs them in FP8."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "DEEP" not in name})
    monkeypatch.setattr(env, "detect", lambda _: Device("cuda", "NVIDIA B200", (10, 0)))
    monkeypatch.setattr(vllm_stand_in.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: tiny())
    write(tmp_path / "fp8", tiny(), block_fp8, BLOCK_FP8)
    trainer = colocated_trainer(tmp_path, str(tmp_path / "fp8"), weight_format="bf16")
    assert llm_of(trainer).environment["VLLM_USE_DEEP_GEMM"] == "0"
    assert "checkpoint's fp8 weights and the trainer bf16" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vllm_mode": "fleet"}, "server or colocate"),
        ({"temperature": 0.7, "top_k": 5}, "plain sampling"),
        ({"expert_parallel_size": 2}, "`expert_parallel_size`"),
        ({"vllm_tensor_parallel_size": 2}, "`vllm_tensor_parallel_size`"),
    ],
)
def test_unsupported_settings_are_refused_before_loading(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        vllm_trainer(tmp_path, str(tmp_path / "not-read"), **{"vllm_mode": "colocate", **changes})


def test_a_server_url_without_a_scheme_is_refused_before_loading(tmp_path):
    with pytest.raises(InputError, match="must be like http"):
        server_trainer(tmp_path, "no address", str(tmp_path / "not-read"))


def test_colocate_refuses_a_model_that_came_from_no_checkpoint(tmp_path):
    with pytest.raises(InputError, match="this model came from none"):
        colocated_trainer(tmp_path, tiny())


def test_colocate_says_how_to_install_vllm(tmp_path):
    sys.modules["vllm"] = None  # `stand_in_installed` restores it.
    with pytest.raises(InputError, match="needs vLLM: pip install"):
        colocated_trainer(tmp_path, str(tmp_path / "not-read"))
