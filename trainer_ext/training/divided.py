"""Training with divided experts. DDP averages the dense adapters; the experts' are handled here.

What is saved is whole, as one process would have saved it, so any number of processes can resume it.
"""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..layers.experts import experts_modules, peers_of
from ..layers.lora import Share, shares
from ..layers.peers import ALONE, Group, Peers
from ..messages import InputError

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

# These keep one value for each weight, so their state is divided as the adapter is.
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


def peers_for(given: dict[str, Any]) -> Peers:
    """From a trainer's arguments."""
    args, model = given["args"], given["model"]
    size, held = getattr(args, "expert_parallel_size", 1), peers_of(model) if isinstance(model, nn.Module) else ALONE
    if held.size not in (1, size):
        raise InputError(f"This model's experts are divided among {held.size} processes. Set expert_parallel_size so.")
    if size < 1 or args.world_size % size:
        raise InputError(
            f"expert_parallel_size={size} must divide the number of processes, and the launch gave {args.world_size}."
            " Start it with `accelerate launch --multi_gpu --num_processes N`."
        )
    if size == 1:
        return ALONE
    if given["peft_config"] is None and not hasattr(model, "peft_config"):
        raise InputError("With expert_parallel_size, only adapters train. Set `peft_config` or `use_peft`.")
    if args.fp16:
        raise InputError("`fp16` does not work with expert_parallel_size: the loss scales would drift apart. Use bf16.")
    if args.optim not in OPTIMIZERS or any(given["optimizers"]) or given.get("optimizer_cls_and_kwargs"):
        raise InputError(f"With expert_parallel_size, choose the optimizer by `optim`: {', '.join(OPTIMIZERS)}.")
    return held if held.size == size else Group(size, args.device, timedelta(seconds=args.ddp_timeout))


def divided_parameters(model: nn.Module) -> list[str]:
    """Those that differ from process to process."""
    own = {weight for _, module in experts_modules(model) if "peers" in vars(module) for weight in module.parameters()}
    adapters = shares(model)
    return [name for name, weight in model.named_parameters() if weight in own or weight in adapters]


def check_trained(model: nn.Module) -> None:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    divided, adapters = set(divided_parameters(model)), shares(model)
    if other := next((name for name in trained if name in divided and trained[name] not in adapters), None):
        raise InputError(f"With expert_parallel_size, the experts train only through LoRA, and {other} is trainable.")
    if trained.keys() <= divided:
        raise InputError("With expert_parallel_size, DDP needs a dense layer to train too. Add to `target_modules`.")


class Divided(Trainer):
    _peers = ALONE

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if isinstance(self._peers, Group) else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if isinstance(peers := self._peers, Group):
            divided, trained = shares(model), [each for each in model.parameters() if each.grad is not None]
            own, dense = ([each.grad for each in trained if (each in divided) == side] for side in (True, False))
            # Each holds the sum over its group's tokens. DDP's rule is the mean over all processes.
            for grad in own:
                if self.args.world_size > peers.size:
                    torch.distributed.all_reduce(grad, group=peers.replicas)
                grad /= self.args.world_size
            own_norm, dense_norm = (get_total_norm(grads).to(peers.device, torch.float32) for grads in (own, dense))
            grad_norm = torch.cat([peers.stacked(own_norm), dense_norm[None]]).norm()
            if self.args.max_grad_norm > 0:
                clip_grads_with_norm_(trained, self.args.max_grad_norm, grad_norm)
        return super()._get_grad_norm(model, grad_norm)

    def _whole(self, share: Share, tensor: Tensor) -> Tensor | None:
        """On the host, and only in the processes that write."""
        assert isinstance(self._peers, Group)
        pieces = self._peers.stacked(tensor)
        return share.joined(pieces).cpu() if self.args.should_save else None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if isinstance(self._peers, Group):
            state_dict, divided = self.model.state_dict(), shares(self.model)
            for name, weight in self.model.named_parameters():
                if weight in divided:
                    state_dict[name] = self._whole(divided[weight], weight.detach())
        super()._save(output_dir, state_dict)

    def _changed_state(self, saved: dict[str, Any], change: Any) -> dict[str, Any]:
        """An optimizer's state dict, with `change(share, tensor)` for each tensor that follows an expert adapter."""
        divided, state = shares(self.model), dict(saved["state"])
        for index, weight in enumerate(each for group in self.optimizer.param_groups for each in group["params"]):
            if weight in divided and index in state:
                state[index] = {
                    key: change(divided[weight], value) if getattr(value, "ndim", 0) else value
                    for key, value in state[index].items()
                }
        return {**saved, "state": state}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not isinstance(self._peers, Group):
            return super()._save_optimizer_and_scheduler(output_dir)
        whole = self._changed_state(self.optimizer.state_dict(), self._whole)
        if self.args.should_save:
            torch.save(whole, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (isinstance(self._peers, Group) and checkpoint and Path(checkpoint, OPTIMIZER_NAME).exists()):
            return super()._load_optimizer_and_scheduler(checkpoint)
        whole = torch.load(Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=True)
        self.optimizer.load_state_dict(self._changed_state(whole, Share.of))
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
