"""SGD steps of each trainer on the same batches, in however many processes. Usage: two_ranks.py FOLDER JOB ..."""

import os
import signal
import sys
import time
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from support.runs import send
from tiny import adapter_weights, even_share, exchanges, lora, prompts, settings, tiny, tokenizer
from transformers import TrainerCallback, TrainerState

from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trainer_ext.training.checkpoint_files import find_defect

FOLDER, RANK, RANKS = sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
COMMON = settings(
    FOLDER, per_device_train_batch_size=8 // RANKS, optim="sgd", learning_rate=0.3, router_aux_loss_coef=0.0,
    ddp_find_unused_parameters=False,
)  # fmt: skip


def sft(model, rows, **options):
    return SFTTrainer(model, SFTConfig(**COMMON | options), None, rows, None, tokenizer(), peft_config=lora())


def grpo(*callbacks, **options):
    config = GRPOConfig(**COMMON | options, num_generations=4, max_completion_length=8, num_iterations=2)
    return GRPOTrainer(tiny(), even_share, config, prompts(), None, tokenizer(), None, [*callbacks], peft_config=lora())


def disjoint():
    """Each rank uses two experts, and never the other rank's."""
    model = tiny()
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, a: (a[0], a[1] % 2 + 2 * RANK, a[2]))
    return sft(model, Dataset.from_dict({"text": ["w5 w6 w7 w8"] * 8}), activation_checkpointing=False)


class Kill(TrainerCallback):
    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 2:
            Path(FOLDER, "killed_at").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def stopped_on_a_slow_disk():
    """The second process is late with its files, and then the first with the one that marks the checkpoint whole."""
    folder, save, mark = Path(FOLDER, "checkpoint-1"), torch.save, TrainerState.save_to_json

    def late_save(*args):
        time.sleep(0.5 * RANK)
        save(*args)

    def late_mark(*args):
        assert {"rng_state_1.pth", "rollouts_1_of_2.pt"} <= set(os.listdir(folder)), "marked whole too early"
        time.sleep(1)
        mark(*args)

    with patch("torch.save", late_save), patch.object(TrainerState, "save_to_json", late_mark):
        with pytest.raises(SystemExit):
            yield
        assert not find_defect(folder), f"rank {RANK} left before the checkpoint was whole"


def refusals():
    """As on nodes that share no disk. One of them has no checkpoint, and then another one."""
    own = Path(FOLDER, f"node_{RANK}")
    trainer = grpo(output_dir=str(own))
    for step, cause in ((2, "There is no whole checkpoint"), (1, "different checkpoints: checkpoint-1, checkpoint-2")):
        if step == 2 - RANK:
            (own / f"checkpoint-{step}").mkdir(parents=True)
            (own / f"checkpoint-{step}/trainer_state.json").write_text("{}")
        with pytest.raises(ValueError, match=f"{cause}.*same disk"):
            trainer.train(resume_from_checkpoint=True)


JOBS = {
    "sft": lambda: sft(tiny(), exchanges(24)),
    "fp8": lambda: sft(tiny(), exchanges(24), weight_format="fp8"),
    "grpo": grpo,
    "joined": lambda: grpo(gradient_accumulation_steps=2, pad_to_multiple_of=128, max_steps=1),
    "disjoint": disjoint,
    "stopped": lambda: grpo(*[send("on_step_begin", 0)] * RANK),
    "killed": lambda: grpo(*[Kill()] * RANK),
    "resumed": grpo,
}

for job in sys.argv[2:]:
    if job == "refusals":
        refusals()
        continue
    trainer = JOBS[job]()
    assert trainer.args.world_size == RANKS
    before, forwards = adapter_weights(trainer.model), []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda *_, seen=forwards: seen.append(torch.is_grad_enabled())
    )
    with stopped_on_a_slow_disk() if job == "stopped" else nullcontext():
        trainer.train(resume_from_checkpoint=job in ("killed", "resumed"))
    changes = {name: value - before[name] for name, value in adapter_weights(trainer.model).items()}
    torch.save(changes, f"{FOLDER}/{job}_{RANK}_of_{RANKS}.pt")
wrapper = weakref.ref(trainer.model_wrapped)
trainer.end()
assert RANKS == 1 or wrapper() is None
