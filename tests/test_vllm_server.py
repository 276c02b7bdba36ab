"""`use_vllm` against a stand-in for the server."""

import base64
import socket
import traceback

import pytest
import torch
import trl
from support.tiny import adapter_weights, even_share, logged, lora, prompts, settings, tiny, tokenizer
from support.vllm_stand_in import StandIn
from transformers import TrainerCallback
from trl.generation import vllm_client

from trainer_ext import GRPOConfig, GRPOTrainer, load_model
from trainer_ext.errors import ServerError
from trainer_ext.kernels.quant.quant_ref import dequantize
from trainer_ext.rollout.sequence import SamplingParams, Sequence
from trainer_ext.rollout.vllm import backend as served
from trainer_ext.rollout.vllm import policy_check


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(policy_check, "PROBE_TOKENS", 8)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def model():
    return tiny(num_hidden_layers=3, mlp_only_layers=[0])


def build(folder, url, base=None, **changes):
    given = {"use_vllm": True, "vllm_mode": "server", "max_steps": 3, "learning_rate": 0.03, **changes}
    config = GRPOConfig(
        **settings(folder, **given), vllm_server_base_url=url, num_generations=2, max_completion_length=6
    )
    return GRPOTrainer(base or model(), even_share, config, prompts(), None, tokenizer(), peft_config=lora())


@pytest.mark.parametrize(("format", "temperature"), [("auto", 1.0), ("fp8", 0.7)])
def test_the_server_samples_from_each_steps_policy(tmp_path, format, temperature):
    theirs = model()
    for name, weight in load_model(model(), weight_format=format).named_parameters():
        if stored := getattr(weight, "stored", None):
            values = torch.stack([dequantize(stored, expert) for expert in range(len(stored.data))])
            theirs.get_parameter(name).data.copy_(values.view(weight.shape))
    with StandIn(theirs, processed_logprobs=temperature != 1) as server:
        trainer = build(tmp_path, server.url, weight_format=format, temperature=temperature)
        trainer.train()
    assert all(weight.abs().max() > 0.01 for weight in adapter_weights(trainer.model).values())
    assert max(logged(trainer, "mismatch/max_logprob_gap")) < 1e-3
    assert logged(trainer, "mismatch/routing_flips") == [0, 0, 0]
    assert (
        len(set(server.names)) == 2 + 3 and list(server.adapters) == ["base"] and not list(tmp_path.glob("for-vllm*"))
    )
    assert trainer.args.use_vllm


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("drops experts", "does not apply its experts"), ("other model", "does not serve the trainer's policy"),
     ("raw log-probs", "--logprobs-mode processed_logprobs"), ("no updates", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
     ("aborts", "ended with 'abort'")],
)  # fmt: skip
def test_a_server_with_another_policy_stops_the_run_before_its_first_step(tmp_path, fault, cause):
    theirs = model()
    if fault == "other model":
        theirs.lm_head.weight.data = theirs.lm_head.weight.data.flip(0)
    with StandIn(theirs, fault) as server:
        trainer = build(tmp_path, server.url, temperature=0.3 if fault == "raw log-probs" else 1.0)
        before = {name: weight.clone() for name, weight in adapter_weights(trainer.model).items()}
        with pytest.raises(ServerError, match=cause):
            trainer.train()
    torch.testing.assert_close(adapter_weights(trainer.model), before, atol=0, rtol=0)


@pytest.mark.parametrize("dropped", ["q_proj", "v_proj"])
def test_a_server_that_ignores_one_dense_target_is_named(tmp_path, dropped):
    with StandIn(model(), f"drops {dropped}") as server:
        trainer = build(tmp_path, server.url)
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
        with pytest.raises(ServerError, match=f"apply its {dropped} part"):
            trainer.train()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_server_that_drifts_later_stops_the_run(tmp_path, dropout):
    class Drift(TrainerCallback):
        def on_step_end(self, *_, **__):
            server.fault = "drops experts"

    with StandIn(model()) as server:
        trainer = build(tmp_path, server.url, tiny(num_hidden_layers=3, mlp_only_layers=[0], attention_dropout=dropout),
                        learning_rate=0.5)  # fmt: skip
        trainer.add_callback(Drift())
        with pytest.raises(ServerError, match="their KL is"):
            trainer.train()
    assert trainer.state.global_step == 1


def test_routes_that_the_server_did_not_record_are_not_replayed(tmp_path, caplog):
    with StandIn(model(), "zero routes") as server:
        trainer = build(tmp_path, server.url, max_steps=1)
        trainer.train()
    assert logged(trainer, "mismatch/max_logprob_gap")[0] < 1e-3 and "Routing is not replayed" in caplog.text


def test_a_login_in_the_url_is_sent_and_never_shown(tmp_path):
    with StandIn(model(), "no updates") as server:
        trainer = build(tmp_path, server.url.replace("//", "//me:hunter%402@"))
        with pytest.raises(ServerError, match=r"--host 127\.0\.0\.1") as raised:
            trainer.train()
    assert server.logins == {"Basic " + base64.b64encode(b"me:hunter@2").decode()}
    assert "hunter" not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(ValueError, match="must be like") as raised:
        build(tmp_path, "ftp://me:" + "hunter" + "@127.0.0.1:1")
    assert "hunter" not in str(raised.value)


def test_trls_config_keeps_its_importance_sampling_mode_with_vllm(tmp_path):
    with StandIn(model()) as server:
        options = settings(tmp_path, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url)
        config = trl.GRPOConfig(**options, num_generations=2, max_completion_length=None)
        trainer = GRPOTrainer(tiny(max_position_embeddings=60), even_share, config, prompts(), None, tokenizer(),
                              peft_config=lora())  # fmt: skip
    assert trainer.vllm_importance_sampling_mode == "sequence_mask"


def test_an_evaluation_sends_the_adapter_once(tmp_path):
    with StandIn(model()) as server:
        trainer = build(tmp_path, server.url, max_steps=1, per_device_eval_batch_size=2)
        trainer.evaluate(prompts(3))
        assert len(server.names) == 2 + 1 and list(server.adapters) == ["base"]
        trainer.train()
        assert trainer.evaluate(prompts(3))["eval_mismatch/max_logprob_gap"] < 1e-3 and len(server.names) == 2 + 3


def test_trls_client_reads_the_same_completion_from_the_stand_in(monkeypatch):
    """It has no route for adapters, so the two clients share only this one."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda *_, **__: True)
    row = Sequence((5, 6, 7), 11, 6)
    with StandIn(model()) as server:
        served.Server(server.url, 10).roll_out("base", [row], SamplingParams(), [])
        client = vllm_client.VLLMClient(server.url)
        theirs = client.generate([list(row.prompt)], max_tokens=row.limit, generation_kwargs={"seed": row.key})
    assert len(row.tokens) == 6 and theirs["completion_ids"] == [row.tokens]
    assert theirs["logprobs"] == [[[each] for each in row.logprobs]]


def test_a_stall_ends_the_run_with_a_checkpoint(tmp_path):
    class Stall(TrainerCallback):
        def on_step_end(self, *_, **__):
            server.fault = "stalls"
            trainer._served.server = served.Server(server.url, 0.2)

    with StandIn(model()) as server:
        trainer = build(tmp_path, server.url)
        trainer.add_callback(Stall())
        with pytest.raises(ServerError, match=r"timed out.*raise vllm_server_timeout"):
            trainer.train()
    assert (tmp_path / "checkpoint-1/trainer_state.json").exists()


def test_a_server_that_is_down_is_named_before_the_weights_load(tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(ServerError, match=f"{url} did not answer"):
            build(tmp_path, url, "not/read", vllm_server_timeout=0.2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"vllm_mode": "fleet"}, "server or colocate"), ({"temperature": 0.7, "top_k": 5}, "plain sampling"),
     ({"expert_parallel_size": 2}, "`expert_parallel_size`"), ({}, "must be like http")],
)  # fmt: skip
def test_what_a_server_cannot_honour_is_refused(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        build(tmp_path, "no address", "not/read", **changes)
