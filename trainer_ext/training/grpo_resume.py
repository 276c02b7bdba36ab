"""What GRPO adds to a checkpoint, so that a resumed run repeats the unbroken one."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..messages import InputError, say_once
from .lasting import Lasting
from .rewards import guarded

ROLLOUTS_VERSION = 1


class GRPOResume(Lasting):
    reward_funcs: list[Any]
    _buffered_inputs: Any
    _step: int

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        plain, dataset = self.reward_funcs, self.train_dataset if self.model.training else self.eval_dataset
        self.reward_funcs = [guarded(*pair, dataset) for pair in zip(plain, self.reward_func_names, strict=True)]
        try:
            return super()._calculate_rewards(*args, **kwargs)
        finally:
            self.reward_funcs = plain

    def _passing_state(self) -> dict[str, Any]:
        return {**super()._passing_state(), "step": self._step, "batches": self._buffered_inputs}

    def _restore_passing_state(self, state: dict[str, Any]) -> None:
        super()._restore_passing_state(state)
        self._step, self._buffered_inputs = state["step"], state["batches"]

    def _rollouts_file(self, folder: str | Path) -> Path:
        return Path(folder, f"rollouts_{self.args.process_index}_of_{self.args.world_size}.pt")

    def _save_own_state(self, folder: Path) -> None:
        """Rollouts that later steps will still use. Generated again, they would come from a newer policy."""
        period = self.args.steps_per_generation * self.num_iterations
        batches = self._buffered_inputs if self._step % period else []
        state = {"format_version": ROLLOUTS_VERSION, "step": self._step, "period": period, "batches": batches}
        torch.save(state, self._rollouts_file(folder))
        if self.use_adaptive_entropy and self.args.should_save:
            # TRL writes this only after the checkpoint is marked whole, and the older ones are deleted.
            control = {"entropy_coef": self.entropy_coef, "last_world_entropy": self._last_world_entropy}
            (folder / "entropy_ctrl_state.json").write_text(json.dumps(control), encoding="utf-8")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._buffered_inputs = None
        if checkpoint and not self.args.ignore_data_skip and self._rollouts_file(checkpoint).exists():
            state = torch.load(self._rollouts_file(checkpoint), map_location="cpu", weights_only=True)
            if state["format_version"] != ROLLOUTS_VERSION:
                raise InputError(f"{checkpoint} was saved by a newer trainer-ext. Upgrade to resume it.")
            per_generation, batches = self.args.steps_per_generation, len(state["batches"])
            if state["period"] == per_generation * self.num_iterations and batches in (0, per_generation):
                self._step, self._buffered_inputs = state["step"], [
                    {key: each.to(self.args.device) if isinstance(each, Tensor) else each for key, each in b.items()}
                    for b in state["batches"]
                ]  # fmt: skip
        if checkpoint and self._buffered_inputs is None and any(Path(checkpoint).glob("rollouts_*.pt")):
            say_once(
                "The batches or the number of processes differ from the checkpoint's, so the run starts with fresh"
                " rollouts and will not repeat the earlier one's samples."
            )
