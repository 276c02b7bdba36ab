"""Training with divided experts. DDP averages the dense adapters; the experts' are handled here."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.experts import experts_modules, peers_of
from ..layers.lora import shares
from ..layers.peers import ALONE, Group, Peers
from ..messages import InputError
from .parts import InParts, Part, check_for_parts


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
    check_for_parts(given, "expert_parallel_size")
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


class Divided(InParts):
    _peers = ALONE

    def _parts(self) -> dict[Tensor, Part]:
        return {**super()._parts(), **shares(self.model)}

    def _averaged_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        if not isinstance(peers := self._peers, Group):
            return super()._averaged_gradients()
        divided, trained = shares(self.model), [each for each in self.model.parameters() if each.grad is not None]
        own, dense = ([each.grad for each in trained if (each in divided) == side] for side in (True, False))
        # Each holds the sum over its group's tokens. DDP's rule is the mean over all processes.
        for grad in own:
            if self.args.world_size > peers.size:
                torch.distributed.all_reduce(grad, group=peers.replicas)
            grad /= self.args.world_size
        return own, dense
