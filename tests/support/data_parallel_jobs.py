"""SGD steps of each trainer on the same batches, in any process count. Usage: data_parallel_jobs.py FOLDER JOB ..."""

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
from transformers import TrainerCallback, TrainerState

from support import runs
from support.runs import assert_same_weights, checkpoints, fail, finished, send
from support.tiny import adapter_weights, even_share, exchanges, lora, prompts, settings, tiny, tokenizer
from trainer_ext import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trainer_ext.errors import InputError, RewardError
from trainer_ext.parallel import ranks
from trainer_ext.trainers import hf_hooks as base
from trainer_ext.trainers.checkpointing.checkpoint_files import find_defect

FOLDER, RANK, RANKS = sys.argv[1], int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
COMMON = settings(
    FOLDER, per_device_train_batch_size=8 // RANKS, optim="sgd", learning_rate=0.3, router_aux_loss_coef=0.0,
    ddp_find_unused_parameters=False,
)  # fmt: skip


def sft(model, rows, **options):
    return SFTTrainer(model, SFTConfig(**COMMON | options), None, rows, None, tokenizer(), peft_config=lora())


def grpo(*callbacks, reward=even_share, **options):
    config = GRPOConfig(**COMMON | options, num_generations=4, max_completion_length=8, num_iterations=2)
    return GRPOTrainer(tiny(), reward, config, prompts(), None, tokenizer(), None, [*callbacks], peft_config=lora())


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


def failures():
    """Each failure reaches both processes, which save what they can."""
    folder = Path(FOLDER, "failures")
    # Three steps make an epoch, so the run resumes in the second one.
    options = {"per_device_train_batch_size": 2, "max_steps": 6, "ddp_find_unused_parameters": False}
    unbroken = finished(runs.sft(folder, **options))
    with pytest.raises(KeyError):
        runs.sft(folder, fail("on_step_begin", 4, KeyError()), **options).train()
    assert checkpoints(folder) == ["checkpoint-4"]

    full_disk = patch("torch.save", side_effect=OSError("No space left on device")) if RANK == 0 else nullcontext()
    with full_disk, pytest.raises(InputError, match="checkpoint-5 could not be written"):
        runs.sft(folder, **options, **runs.EVERY_STEP).train(True)
    assert_same_weights(finished(runs.sft(folder, **options), resume=True), unbroken)

    def fragile(trainer_state, **columns):
        assert (RANK, trainer_state.global_step) != (1, 2)
        return even_share(**columns)

    with pytest.raises(RewardError, match="fragile raised AssertionError"):
        runs.grpo(folder, reward=fragile, **options).train()
    assert checkpoints(folder) == ["checkpoint-2"]

    # A step that takes too long after a signal is given up.
    with patch.object(base, "MAX_SECONDS_TO_FINISH_STEP", 0), pytest.raises(SystemExit):
        runs.sft(folder, *[send("on_substep_end", 1)] * RANK, gradient_accumulation_steps=3, **options).train()
    assert checkpoints(folder) == ["checkpoint-1"]


JOBS = {
    "sft": lambda: sft(tiny(), exchanges(24)),
    "fp8": lambda: sft(tiny(), exchanges(24), weight_format="fp8"),
    "grpo": grpo,
    "accumulated": lambda: grpo(gradient_accumulation_steps=2, pad_to_multiple_of=128, max_steps=1),
    "disjoint": disjoint,
    "stopped": lambda: grpo(*[send("on_step_begin", 0)] * RANK),
    "killed": lambda: grpo(*[Kill()] * RANK),
    "resumed": grpo,
}

for job in sys.argv[2:]:
    if job in ("refusals", "failures"):
        {"refusals": refusals, "failures": failures}[job]()
        continue
    trainer = JOBS[job]()
    assert trainer.args.world_size == RANKS
    before = adapter_weights(trainer.model)
    if job == "killed":
        ranks.MAX_MEETING_SECONDS = 1
    with stopped_on_a_slow_disk() if job == "stopped" else nullcontext():
        trainer.train(resume_from_checkpoint=job in ("killed", "resumed"))
    changes = {name: value - before[name] for name, value in adapter_weights(trainer.model).items()}
    torch.save(changes, f"{FOLDER}/{job}_{RANK}_of_{RANKS}.pt")
wrapper = weakref.ref(trainer.model_wrapped)
trainer.end()
assert RANKS == 1 or wrapper() is None
