"""Put a resumed run at its place in the data, and in the schedule of evaluations."""

import base64
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler
from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments
from trl.trainer.utils import RepeatSampler


@dataclass(frozen=True)
class EpochStart:
    """The start of the pass over the data that a step belongs to. A stream has no length to work it out from."""

    epoch: int
    step: int
    # The CPU generator's state in base64. Samplers with no generator of their own, as for `group_by_length`, use it.
    rng: str

    @classmethod
    def now(cls, epoch: int, step: int) -> "EpochStart":
        return cls(epoch, step, base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode())

    def restore_rng(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(base64.b64decode(self.rng)), dtype=torch.uint8))


def batch_sampler_of(dataloader: DataLoader) -> Any:
    """Return the batch sampler inside accelerate's wrappers, or None."""
    batch_sampler = getattr(dataloader, "batch_sampler", None)
    while hasattr(batch_sampler, "batch_sampler"):
        batch_sampler = batch_sampler.batch_sampler  # type: ignore[union-attr]
    return batch_sampler


def sampler_of(dataloader: DataLoader) -> Sampler | None:
    return getattr(batch_sampler_of(dataloader), "sampler", None)


def advance_to_epoch(dataloader: DataLoader, epoch: int) -> None:
    """Bring a new data loader's sampler to the state that it has after `epoch` passes."""
    sampler = sampler_of(dataloader)
    if isinstance(sampler, RepeatSampler):
        # It draws each pass's order from one generator, as the pass starts.
        for _ in range(epoch):
            next(iter(sampler), None)
    # accelerate does not reach the sampler of a loader that is both sharded and skipping batches.
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)  # type: ignore[union-attr]


def is_evaluation(log_entry: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") and key.endswith("runtime") for key in log_entry)


def missed_evaluation(args: TrainingArguments, state: TrainerState) -> TrainerControl | None:
    """Return what is still to do at a checkpoint's step, if it was saved before that step's evaluation ended."""
    flow = DefaultFlowCallback()
    control = flow.on_step_end(args, state, TrainerControl())
    if control.should_training_stop or float(state.epoch).is_integer():
        control = flow.on_epoch_end(args, state, control)
    done = any(entry["step"] == state.global_step and is_evaluation(entry) for entry in state.log_history)
    if done or not control.should_evaluate:
        return None
    return TrainerControl(should_evaluate=True, should_save=control.should_save)
