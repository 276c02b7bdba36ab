"""Our importance correction against TRL's own, which it makes only for vLLM."""

import pytest
import torch
import trl
from support.tiny import adapter_weights, even_share, pair, prompts, settings, tiny, token_lists, tokenizer

from trainer_ext import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


class CorrectedTRL(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.use_vllm = True
        try:
            return super()._compute_loss(model, inputs)
        finally:
            self.use_vllm = False


def rollout(texts, trainer):
    """Log-probs that are far enough from the policy's for some ratios to pass the limits, and one that is unknown."""
    completions = token_lists(*(1 + 3 * row % 4 for row in range(len(texts))))
    logprobs = [[-4.0 - token % 7 / 5 for token in ids] for ids in completions]
    logprobs[1][1] = None
    return {"prompt_ids": tokenizer()(texts)["input_ids"], "completion_ids": completions, "logprobs": logprobs}


@pytest.mark.parametrize(
    ("loss_type", "mode", "options"),
    [
        ("dapo", "token_truncate", {"beta": 0.2}),
        ("bnpo", "token_mask", {"off_policy_mask_threshold": 0.1}),
        ("grpo", "sequence_mask", {}),
        ("dr_grpo", "sequence_truncate", {"top_entropy_quantile": 0.6}),
        ("grpo", "token_truncate", {"importance_sampling_level": "sequence", "num_iterations": 2}),
        ("luspo", "token_truncate", {"importance_sampling_level": "sequence", "top_entropy_quantile": 0.6}),
        ("cispo", "token_mask", {"importance_sampling_level": "sequence"}),
        ("sapo", "token_truncate", {"num_iterations": 2}),
        ("vespo", "token_mask", {"beta": 0.2}),
        ("vespo", "token_truncate", {"num_iterations": 2}),
    ],
)
def test_loss_metrics_and_step_equal_trls(tmp_path, loss_type, mode, options):
    options = settings(tmp_path, max_steps=2, optim="sgd", learning_rate=0.3, per_device_train_batch_size=8, **options)
    options |= {"num_generations": 4, "max_completion_length": 8, "loss_type": loss_type}
    options |= {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.3}
    ours, stock = pair(tiny(num_hidden_layers=1))
    trainers = [
        kind(model, even_share, config(**options), prompts(), None, tokenizer(), rollout_func=rollout)
        for kind, config, model in ((GRPOTrainer, GRPOConfig, ours), (CorrectedTRL, trl.GRPOConfig, stock))
    ]
    for trainer in trainers:
        trainer.train()
    for actual, wanted in zip(*(trainer.state.log_history[:2] for trainer in trainers), strict=True):
        del wanted["step_time"]
        assert 0 < wanted["sampling/frac_modified_importance_sampling_ratio"] < 1
        assert {name: actual[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(adapter_weights(ours), adapter_weights(stock), atol=2e-5, rtol=2e-4)
