"""A vLLM server that does not serve the trainer's policy stops the run."""

import pytest
import torch
from support.tiny import adapter_weights
from support.vllm_stand_in import StandIn, partly_dense, server_trainer, stand_in_installed  # noqa: F401
from transformers import TrainerCallback

from trainer_ext.errors import ServerError


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("drops experts", "does not apply it to experts"),
        ("other model", "does not serve the trainer's policy"),
        ("raw log-probs", "--logprobs-mode processed_logprobs"),
        ("no updates", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ("aborts", "ended with 'abort'"),
    ],
)
def test_a_server_with_another_policy_stops_the_run_before_its_first_step(tmp_path, fault, cause):
    theirs = partly_dense()
    if fault == "other model":
        theirs.lm_head.weight.data = theirs.lm_head.weight.data.flip(0)
    with StandIn(theirs, fault) as server:
        trainer = server_trainer(tmp_path, server.url, temperature=0.3 if fault == "raw log-probs" else 1.0)
        before = adapter_weights(trainer.model)
        with pytest.raises(ServerError, match=cause):
            trainer.train()
    torch.testing.assert_close(adapter_weights(trainer.model), before, atol=0, rtol=0)


@pytest.mark.parametrize("dropped", ["q_proj", "v_proj"])
def test_a_server_that_ignores_one_dense_target_is_named(tmp_path, dropped):
    with StandIn(partly_dense(), f"drops {dropped}") as server:
        trainer = server_trainer(tmp_path, server.url)
        for name, weight in trainer.model.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
        with pytest.raises(ServerError, match=f"apply it to {dropped}"):
            trainer.train()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_server_that_drifts_later_stops_the_run(tmp_path, dropout):
    class Drift(TrainerCallback):
        def on_step_end(self, *_, **__):
            server.fault = "drops experts"

    with StandIn(partly_dense()) as server:
        trainer = server_trainer(tmp_path, server.url, partly_dense(attention_dropout=dropout), learning_rate=0.5)
        trainer.add_callback(Drift())
        with pytest.raises(ServerError, match="their KL is"):
            trainer.train()
    assert trainer.state.global_step == 1
