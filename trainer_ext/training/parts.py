"""Training an adapter of which each process holds a part, under expert parallel or FSDP.

What is saved is whole, as one process would have saved it, so any number of processes can resume it in any mode.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..layers.peers import stacked
from ..messages import InputError

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

# These keep one value for each weight, so their state is split as the adapter is.
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


class Part(Protocol):
    def of(self, whole: Tensor) -> Tensor: ...

    def joined(self, pieces: Tensor) -> Tensor: ...


def check_for_parts(given: dict[str, Any], mode: str) -> None:
    """`given` are a trainer's arguments."""
    args = given["args"]
    if given["peft_config"] is None and not hasattr(given["model"], "peft_config"):
        raise InputError(f"With {mode}, only adapters train. Set `peft_config` or `use_peft`.")
    if args.fp16:
        raise InputError(f"`fp16` does not work with {mode}: the loss scales would drift apart. Use bf16.")
    if args.optim not in OPTIMIZERS or any(given["optimizers"]) or given.get("optimizer_cls_and_kwargs"):
        raise InputError(f"With {mode}, choose the optimizer by `optim`: {', '.join(OPTIMIZERS)}.")


class InParts(Trainer):
    _holders: Any = None  # The process group whose parts make one adapter. None where each process has all of it.

    def _parts(self) -> dict[Tensor, Part]:
        """The weights of which this process holds a part."""
        return {}

    def _piece(self, tensor: Tensor) -> Tensor:
        """A part as a plain tensor, of the same shape in every process."""
        return tensor

    def _averaged_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those of the parts, and those that are the same in every process."""
        return [], []

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._holders else super()._clip_grad_norm(model)

    @torch.no_grad()
    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if self._holders:
            own, common = self._averaged_gradients()
            norms = [get_total_norm(grads).to(self.args.device, torch.float32) for grads in (own, common)]
            grad_norm = torch.cat([stacked(norms[0], self._holders), norms[1][None]]).norm()
            if self.args.max_grad_norm > 0:
                torch._foreach_mul_(own + common, (self.args.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1))
        return super()._get_grad_norm(model, grad_norm)

    def _whole(self, part: Part, tensor: Tensor) -> Tensor | None:
        """On the host, and only in the processes that write."""
        pieces = stacked(self._piece(tensor), self._holders)
        return part.joined(pieces).cpu() if self.args.should_save else None

    def _whole_adapter(self) -> dict[str, Tensor | None]:
        parts, named = self._parts(), self.model.named_parameters()
        return {name: self._whole(parts[weight], weight.detach()) for name, weight in named if weight in parts}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._holders:
            state_dict = self.model.state_dict() | self._whole_adapter()
        super()._save(output_dir, state_dict)

    def _changed_state(self, saved: dict[str, Any], change: Any) -> dict[str, Any]:
        """An optimizer's state dict, with `change(part, tensor)` for each tensor that follows a part."""
        parts, state = self._parts(), dict(saved["state"])
        for index, weight in enumerate(each for group in self.optimizer.param_groups for each in group["params"]):
            if weight in parts and index in state:
                state[index] = {
                    key: change(parts[weight], value) if getattr(value, "ndim", 0) else value
                    for key, value in state[index].items()
                }
        return {**saved, "state": state}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._holders:
            return super()._save_optimizer_and_scheduler(output_dir)
        whole = self._changed_state(self.optimizer.state_dict(), self._whole)
        if self.args.should_save:
            torch.save(whole, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (self._holders and checkpoint and Path(checkpoint, OPTIMIZER_NAME).exists()):
            return super()._load_optimizer_and_scheduler(checkpoint)
        whole = torch.load(Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=True)
        self.optimizer.load_state_dict(self._changed_state(whole, lambda part, tensor: part.of(tensor)))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
