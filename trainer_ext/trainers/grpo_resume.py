"""GRPO's hooks for rewards and checkpoints, so that a resumed run repeats the unbroken one."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..log import log_once
from .checkpointing.checkpoint_files import ENTROPY_STATE, REFERENCE_MODEL, read_json
from .hf_hooks import TrainerBase
from .rewards import RewardGuard

ROLLOUTS_VERSION = 1


class GRPOResume(TrainerBase):
    step_attributes = ("_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy", "_entropy_window_stats")

    reward_funcs: list[Any]
    _buffered_inputs: Any
    _step: int
    entropy_coef: float
    _last_world_entropy: float

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        functions = self.reward_funcs
        guard = RewardGuard(self.train_dataset if self.model.training else self.eval_dataset)
        self.reward_funcs = [guard.wrap(*pair) for pair in zip(functions, self.reward_func_names, strict=True)]
        try:
            with self.step_timer.apart() as span:
                rewards = super()._calculate_rewards(*args, **kwargs)
        finally:
            self.reward_funcs = functions
        with self.ranks.failing_together():
            if guard.error:
                raise guard.error
        self._metrics["train" if self.model.training else "eval"]["rewards/seconds"].append(span.seconds)
        return rewards

    def _rollouts_file(self, folder: str | Path) -> Path:
        return Path(folder, f"rollouts_{self.args.process_index}_of_{self.args.world_size}.pt")

    def _save_rng_state(self, output_dir: str) -> None:
        with self.checkpointer.writing(output_dir):
            self._save_rollouts(Path(output_dir))
            if self.use_adaptive_entropy and self.args.should_save:
                # TRL writes this only after the checkpoint is marked complete, and the older ones are deleted.
                control = {"entropy_coef": self.entropy_coef, "last_world_entropy": self._last_world_entropy}
                Path(output_dir, ENTROPY_STATE).write_text(json.dumps(control), encoding="utf-8")
            if self.args.sync_ref_model and self.args.should_save:
                torch.save(self.ref_model.state_dict(), Path(output_dir, REFERENCE_MODEL))
        super()._save_rng_state(output_dir)

    def _save_rollouts(self, folder: Path) -> None:
        """Save the rollouts that later steps will use. Generated again, they would come from a newer policy."""
        period = self.args.steps_per_generation * self.num_iterations
        batches = self._buffered_inputs if self._step % period else []
        state = {"format_version": ROLLOUTS_VERSION, "step": self._step, "period": period, "batches": batches or []}
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, self._rollouts_file(folder))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._buffered_inputs = None
        if checkpoint and self.use_adaptive_entropy and (control := read_json(Path(checkpoint, ENTROPY_STATE))):
            # TRL's own loading is not reached when the optimizer's state is sharded.
            self.entropy_coef = control["entropy_coef"]
            self._last_world_entropy = control["last_world_entropy"]
        if checkpoint and self.args.sync_ref_model:
            self._load_reference_model(Path(checkpoint, REFERENCE_MODEL))
        if checkpoint and self.args.ignore_data_skip:
            self._step = 0
        elif checkpoint:
            self._load_rollouts(checkpoint)

    def _load_reference_model(self, path: Path) -> None:
        if path.exists():
            self.ref_model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
        else:
            log_once(f"{path.parent} does not hold the synced reference model, so that starts again from the base.")

    def _load_rollouts(self, checkpoint: str) -> None:
        path = self._rollouts_file(checkpoint)
        state = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
        if state and state["format_version"] != ROLLOUTS_VERSION:
            raise InputError(f"{checkpoint} was saved by a newer trainer-ext. Upgrade to resume it.")
        per_generation = self.args.steps_per_generation
        fits = state.get("period") == per_generation * self.num_iterations
        fits = fits and len(state["batches"]) in (0, per_generation)
        if not all(self.ranks.all_gather_object(fits)):
            log_once(
                "The checkpoint has no rollouts for these batches and this number of processes, so the run starts with"
                " fresh rollouts and may not repeat the earlier one's samples."
            )
            return
        self._step = state["step"]
        self._buffered_inputs = [_on_device(batch, self.args.device) for batch in state["batches"]]


def _on_device(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
