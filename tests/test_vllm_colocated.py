"""`use_vllm` with vllm_mode=colocate, against a stand-in for the engine."""

import os
import sys

import pytest
from support import vllm_stand_in
from support.tiny import adapter_weights, logged, saved, tiny
from test_quantized import BLOCK_FP8, block_fp8, write
from test_vllm_server import build, model, short_probes  # noqa: F401

from trainer_ext.errors import ServerError
from trainer_ext.platforms import env as defaults
from trainer_ext.platforms.device import Device


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    for name, module in vllm_stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)


def colocated(folder, base, **changes):
    return build(folder, None, base, vllm_mode="colocate", **changes)


@pytest.mark.parametrize(("temperature", "sleeps"), [(1.0, False), (0.7, True)])
def test_the_engine_samples_from_each_steps_policy(tmp_path, temperature, sleeps):
    base = saved(tmp_path / "model", model())
    trainer = colocated(tmp_path, base, temperature=temperature, vllm_enable_sleep_mode=sleeps)
    engine = trainer._served.server.llm
    assert engine.asleep == sleeps and "RANK" not in os.environ
    assert (engine.options["max_num_seqs"], engine.options["max_num_batched_tokens"]) == (4, 4096)
    trainer.train()
    assert all(weight.abs().max() > 0.01 for weight in adapter_weights(trainer.model).values())
    assert max(logged(trainer, "mismatch/max_logprob_gap")) < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0, 0, 0]
    assert len(engine.numbers) == 2 + 3 and list(engine.adapters) == ["base"] and engine.asleep == sleeps
    assert not list(tmp_path.glob("for-vllm*"))


def test_the_safe_defaults_follow_the_checkpoint_and_precede_the_engine(tmp_path, monkeypatch, caplog):
    """The trainer decodes the weights, and vLLM still runs them in FP8."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "DEEP" not in name})
    monkeypatch.setattr(defaults, "detect", lambda _: Device("cuda", "NVIDIA B200", (10, 0)))
    monkeypatch.setattr(vllm_stand_in.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: tiny())
    write(tmp_path / "fp8", tiny(), block_fp8, BLOCK_FP8)
    trainer = colocated(tmp_path, str(tmp_path / "fp8"), weight_format="bf16")
    assert trainer._served.server.llm.environment["VLLM_USE_DEEP_GEMM"] == "0"
    assert "checkpoint's fp8 weights and the trainer bf16" in caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("drops experts", "does not apply its experts"), ("aborts", "ended with 'abort'"),
     ("other model", "colocated vLLM does not serve the trainer's policy")],
)  # fmt: skip
def test_an_engine_with_another_policy_stops_the_run_before_its_first_step(tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(vllm_stand_in.LLM, "fault", fault)
    trainer = colocated(tmp_path, saved(tmp_path / "model", model()))
    if fault == "other model":
        trainer.model.lm_head.weight.data = trainer.model.lm_head.weight.data.flip(0)
    with pytest.raises(ServerError, match=cause):
        trainer.train()
    assert trainer.state.global_step == 0


def test_what_the_engine_cannot_honour_is_refused_before_loading(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="vllm_tensor_parallel_size"):
        colocated(tmp_path, "not/read", vllm_tensor_parallel_size=2)
    with pytest.raises(ValueError, match="this model came from none"):
        colocated(tmp_path, model())
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ValueError, match="needs vLLM: pip install"):
        colocated(tmp_path, "not/read")
