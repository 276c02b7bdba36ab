"""Jobs that must end the same however the experts are divided. Usage: expert_parallel_jobs.py SIZE JOB ..."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from test_tools import look_up, parse_response

from support.tiny import chat_tokenizer, even_share, exchanges, logged, lora, pair, prompts, settings, tiny, tokenizer
from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trainer_ext.cli.main import main
from trainer_ext.layers.parameter_ref import ParameterRef
from trainer_ext.rollout.model_runner import Decoder

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZE = int(sys.argv[1]) if __name__ == "__main__" else 1
ADAPTER = partial(lora, target_modules=["o_proj"])


def common(job, **changes):
    """SGD shows a wrongly scaled gradient, which Adam would hide."""
    given = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "max_grad_norm": 0.5, **changes}
    return settings(
        f"{job}_{RANKS}", per_device_train_batch_size=8 // RANKS, router_aux_loss_coef=0.0, expert_parallel_size=SIZE,
        ddp_find_unused_parameters=False, **given,
    )  # fmt: skip


def sft(job, model, adapter=None, held_out=None, **changes):
    config = None if hasattr(model, "peft_config") else adapter or ADAPTER()
    return SFTTrainer(
        model, SFTConfig(**common(job, **changes)), None, exchanges(24), held_out, tokenizer(), peft_config=config
    )


def grpo(job, model, adapter=None, **changes):
    """Rows stop at different lengths, so one process finishes first."""
    config = GRPOConfig(
        **common(job, **changes), num_generations=2, max_completion_length=12,
        generation_kwargs={"eos_token_id": list(range(1, 96, 4))},
    )  # fmt: skip
    return GRPOTrainer(model, even_share, config, prompts(), None, tokenizer(), peft_config=adapter or ADAPTER())


def tools(job):
    words = chat_tokenizer()
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": f"{n} + 1?"}]} for n in range(8)])
    config = GRPOConfig(
        **common(job), num_generations=2, max_completion_length=200, max_tool_calling_iterations=2,
        generation_kwargs={"eos_token_id": list(range(1, len(words), 4))},
    )  # fmt: skip
    model = tiny(vocab_size=len(words))
    return GRPOTrainer(model, even_share, config, rows, None, words, peft_config=ADAPTER(), tools=[look_up])


def idle(job):
    """No token goes to the second process's experts."""
    model = tiny()
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1] % 2, a[2]))
    return sft(job, model, max_steps=3)


ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "max_steps": 3, "save_strategy": "steps"}
# The first checkpoint holds rollouts that the second step uses.
REUSED = {"beta": 0.1, "num_iterations": 2, "max_steps": 3}
TRAINERS = {
    "sft": lambda job: sft(job, "qwen3_moe", **ADAM, save_steps=1),
    "resumed": lambda job: sft(job, "qwen3_moe", **ADAM),
    "fp8": lambda job: sft(job, "fp8"),
    "nvfp4": lambda job: sft(job, "qwen3_moe", weight_format="nvfp4"),
    "stacked": lambda job: sft(job, "gpt_oss"),
    "mxfp4": lambda job: sft(job, "mxfp4"),
    "object": lambda job: sft(job, pair()[1], weight_format="fp8"),
    "grpo": lambda job: grpo(job, "qwen3_moe", **REUSED, save_strategy="steps", save_steps=1),
    "grpo_resumed": lambda job: grpo(job, "qwen3_moe", **REUSED),
    "accumulated": lambda job: grpo(job, "qwen3_moe", gradient_accumulation_steps=2, max_steps=1),
    "buckets": lambda job: grpo(job, tiny("deepseek_v3")),
    "recurrent": lambda job: grpo(job, tiny("qwen3_next")),
    "tools": tools,
    "idle": idle,
}
PATCHES = {
    "grpo": lambda: patch("trainer_ext.rollout.prefill.CHUNK_TOKENS", 5),
    # The batches and runs of steps that graphs take, with each step run eagerly.
    "buckets": lambda: patch.multiple(
        Decoder, create=True, graphed=property(lambda _: True, lambda *_: None), _step_and_capture=Decoder._step
    ),
    # Only the first process calls tools.
    "tools": lambda: patch(
        "trl.trainer.grpo_trainer.parse_response", lambda words, ids, **_: parse_response(words, [RANK == 0])
    ),
}


def expert_bytes(model):
    weights = [weight for name, weight in model.named_parameters() if ".experts." in name and ".ref." not in name]
    return sum(getattr(weight, "codes", weight).untyped_storage().nbytes() for weight in weights)


def train(job):
    held, hold = [], ParameterRef.hold_floats
    with patch.object(ParameterRef, "hold_floats", lambda slot, stack: held.append(len(stack)) or hold(slot, stack)):
        trainer = TRAINERS[job](job)
    assert trainer.args.world_size == RANKS
    with PATCHES.get(job, nullcontext)():
        trainer.train({"resumed": "sft_2/checkpoint-1", "grpo_resumed": "grpo_2/checkpoint-1"}.get(job))
    trainer.save_model()
    facts = {name: logged(trainer, name) for name in ("grad_norm", "mismatch/max_logprob_gap", "tools/call_frequency")}
    torch.save({**facts, "bytes": expert_bytes(trainer.model), "read": held}, f"{job}_{RANK}_of_{RANKS}.pt")
    return trainer


def refusals():
    with pytest.raises(ValueError, match=r"3 experts cannot be divided among 2 processes. They can among 1, 3"):
        sft("refused", tiny(num_experts=3))
    with pytest.raises(ValueError, match="no experts"):
        SFTTrainer(tiny("llama"), SFTConfig(**common("refused")), None, exchanges(), None, tokenizer(),
                   peft_config=lora(target_parameters=None))  # fmt: skip
    with pytest.raises(ValueError, match="`optim`"):
        sft("refused", tiny(), optim="adafactor")
    with pytest.raises(ValueError, match=r"trainer\.save_model"):
        sft("refused", tiny()).model.save_pretrained("refused")
    assert not Path("refused").exists()


def evaluate():
    from trainer_ext.evaluation import tasks

    with patch.object(tasks, "TaskManager", partial(tasks.TaskManager, include_defaults=False)):
        assert main(["eval", "--config", "gate.yaml", "--adapter", "adapter", "--output", f"eval_{RANKS}.json"]) == 0


def run(*jobs):
    for job in jobs:
        {"refusals": refusals, "eval": evaluate}.get(job, partial(train, job))()


if __name__ == "__main__":
    run(*sys.argv[2:])
