"""Short runs on a one-layer model, and ways to stop them."""

import os
import signal

import pytest
import torch
from transformers import TrainerCallback

from support.tiny import even_share, exchanges, lora, prompts, settings, tiny, tokenizer
from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def one_layer(family="qwen3_moe", **changes):
    return tiny(family, num_hidden_layers=1, **changes)


def sft(folder, *callbacks, model=None, rows=None, held_out=None, adapter=lora, **options):
    config = SFTConfig(**settings(folder, **{"activation_checkpointing": False, **options}))
    rows = exchanges() if rows is None else rows
    return SFTTrainer(
        model or one_layer(),
        config,
        train_dataset=rows,
        eval_dataset=held_out,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        peft_config=adapter and adapter(),
    )


def grpo(folder, *callbacks, model=None, rows=None, held_out=None, adapter=lora, reward=even_share, **options):
    options = {"num_generations": 2, "max_completion_length": 4, "activation_checkpointing": False, **options}
    return GRPOTrainer(
        model or one_layer(),
        reward,
        GRPOConfig(**settings(folder, **options)),
        train_dataset=prompts() if rows is None else rows,
        eval_dataset=held_out,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        peft_config=adapter and adapter(),
    )


def trained_weights(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.model.named_parameters() if weight.requires_grad}


def finished(trainer, resume=None):
    """Train, and return the trained weights."""
    trainer.train(resume_from_checkpoint=resume)
    return trained_weights(trainer)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("*checkpoint-*"))


class At(TrainerCallback):
    """Calls `action` at a callback event, when `step` steps are done."""

    def __init__(self, event, step, action):
        def call(args, state, *_, **__):
            if state.global_step == step:
                action()

        setattr(self, event, call)


def send(event, step, number=signal.SIGTERM):
    return At(event, step, lambda: os.kill(os.getpid(), number))


def fail(event, step, error):
    def action():
        raise error

    return At(event, step, action)


@pytest.fixture
def default_signals():
    """A shell's background job starts with SIGINT ignored, and one under nohup with SIGHUP ignored."""
    defaults = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
        signal.SIGUSR1: signal.SIG_DFL,
    }
    before = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
