"""GRPO on an installed vLLM. Usage, for a colocated engine: -m support.vllm_jobs FOLDER"""

import sys

from support.tiny import even_share, logged, lora, prompts, settings, tokenizer
from trainer_ext import GRPOConfig, GRPOTrainer


def assert_trains_on_policy(folder, **changes):
    """Train the dense model in `folder`/model, and assert that vLLM had each step's adapter."""
    options = settings(folder, use_vllm=True, learning_rate=0.03, **changes)
    config = GRPOConfig(**options, num_generations=2, max_completion_length=6, vllm_gpu_memory_utilization=0.2)
    adapter = lora(target_parameters=None)
    trainer = GRPOTrainer(f"{folder}/model", even_share, config, prompts(), None, tokenizer(), peft_config=adapter)
    trainer.train()
    # A step of this size moves log-probs by tenths, so an adapter that is one step old would show.
    gaps = logged(trainer, "mismatch/max_logprob_gap")
    assert len(gaps) == 3 and max(gaps) < 0.02, gaps
    assert min(logged(trainer, "grad_norm")) > 0
    trainer.end()


if __name__ == "__main__":
    assert_trains_on_policy(sys.argv[1], temperature=0.7)
