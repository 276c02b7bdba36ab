"""Move parts of a training run to the host, when the estimate says that an update would not fit without."""

import contextlib
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from ..layers.host_embedding import offload_embedding, restore_embedding
from ..layers.recompute import checkpointed_layers, offload_inputs_from
from ..loading.origin import current_record
from ..log import log_once
from ..platforms.memory import (
    free_memory,
    may_configure_allocator,
    release_cached_memory,
    reserved_by_graphs,
    set_expandable_segments,
)
from . import optimizer_state
from .estimate import CONTEXT_BYTES, activation_bytes, embedding_obstacle
from .plan import ACTIVATIONS, DESCRIPTIONS, EMBEDDINGS, OPTIMIZER, choose_offload

HOST = torch.device("cpu")
PINNED_OVERHEAD = 2  # torch rounds a pinned tensor's memory up to a power of 2.


@dataclass(frozen=True)
class RunTraits:
    """What the choice depends on, besides the model and the optimizer.

    Attributes:
        is_sharded: Ranks gather a sharded run's weights and state on their GPUs.
        has_layer_graphs: Piecewise graphs either serve a forward from their pool, or give it up for that forward.
        offloads_activations: TRL or transformers has been asked to.
    """

    device: torch.device
    is_sharded: bool
    has_layer_graphs: bool
    offloads_activations: bool


class Offloader:
    """Offloads during one call of `train()`. No result depends on it, so each rank and each resume chooses anew."""

    def __init__(self, model: PreTrainedModel, optimizer: Optimizer, traits: RunTraits) -> None:
        self.model = model
        self.optimizer = optimizer
        self.traits = traits
        self.embedding = model.get_input_embeddings()
        self.layers = checkpointed_layers(model)
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.obstacles = self._obstacles()
        self.offloaded = {OPTIMIZER} if optimizer_state.is_offloaded(optimizer) else set()
        self.min_tokens = math.inf  # Of a forward whose activations are offloaded.
        self.host_room = free_memory(HOST)
        self.has_expandable_segments = False
        self._hook: Any = None

    def force(self, parts: Collection[str]) -> None:
        """Offload these parts, whatever memory is free."""
        for part in parts:
            if not self.obstacles[part]:
                self._offload(part, tokens=0)
            if reason := self.obstacles[part]:
                log_once(f"`cpu_offload` cannot move {DESCRIPTIONS[part]} to the host, because {reason}.")
            else:
                log_once(f"The host holds {DESCRIPTIONS[part]}, as `cpu_offload` asks.", logging.INFO)

    def watch(self) -> None:
        """Make room for an update now, and again before each forward of one, whose size only then is known."""
        self.make_room(tokens=0)
        self._hook = self.embedding.register_forward_hook(self._after_embedding)

    def close(self) -> None:
        """Leave an ordinary model behind. The optimizer keeps its state on the host."""
        if self._hook:
            self._hook.remove()
        offload_inputs_from(self.layers, math.inf)
        # An error that ends the run must not be hidden by this one. The model works either way.
        with contextlib.suppress(torch.OutOfMemoryError):
            restore_embedding(self.embedding)
        if self.has_expandable_segments:
            set_expandable_segments(False)

    def make_room(self, tokens: int) -> None:
        """Offload what an update of this many tokens needs gone."""
        activations = activation_bytes(self.model, tokens)
        is_on_device = not self.traits.offloads_activations and tokens < self.min_tokens
        saved_inputs = activations.saved_inputs if is_on_device else 0
        gradients = sum(weight.nbytes for weight in self.trained if weight.grad is None)
        to_come = gradients + optimizer_state.state_bytes(self.optimizer, only_to_come=True)
        shortfall = to_come + saved_inputs + activations.workspace + CONTEXT_BYTES - self._free_bytes()
        if shortfall <= 0:
            return
        sizes = {OPTIMIZER: optimizer_state.state_bytes(self.optimizer), ACTIVATIONS: saved_inputs}
        if EMBEDDINGS not in self.offloaded and not self.obstacles[EMBEDDINGS]:
            sizes[EMBEDDINGS] = self.embedding.weight.nbytes
        for part in choose_offload(shortfall, {part: size for part, size in sizes.items() if not self.obstacles[part]}):
            if PINNED_OVERHEAD * sizes[part] > self.host_room:
                log_once(f"GPU memory is short, and the host has no room for {DESCRIPTIONS[part]} either.")
                continue
            is_new = part not in self.offloaded
            self._offload(part, tokens)
            if part in self.offloaded:
                shortfall -= sizes[part]
            if part != ACTIVATIONS:
                self.host_room -= PINNED_OVERHEAD * sizes[part]
            if is_new and part in self.offloaded:
                when = f" in forwards such as this one, of {tokens} tokens" if part == ACTIVATIONS else ""
                log_once(
                    f"GPU memory is short, so the host holds {DESCRIPTIONS[part]} ({sizes[part] / 2**30:.1f} GiB)"
                    f"{when}. The results are the same, and steps are slower."
                )
        if shortfall > 0:
            self._avoid_fragmentation()

    def _avoid_fragmentation(self) -> None:
        """Do without the estimate's slack: gradients would land in the large segments that a forward has freed."""
        if self.has_expandable_segments or not may_configure_allocator(self.traits.device):
            return
        self.has_expandable_segments = True
        set_expandable_segments(True)
        release_cached_memory(self.traits.device)
        log_once("Offloading leaves little GPU memory to spare, so torch's allocator uses `expandable_segments`.")

    def _after_embedding(self, module: nn.Module, args: Any, output: Tensor) -> None:
        if torch.is_grad_enabled():
            self.make_room(output.shape[:-1].numel())

    def _free_bytes(self) -> int:
        device = self.traits.device
        return free_memory(device) + (reserved_by_graphs(device) if self.traits.has_layer_graphs else 0)

    def _offload(self, part: str, tokens: int) -> None:
        if part == OPTIMIZER:
            optimizer_state.offload_state(self.optimizer)
        elif part == ACTIVATIONS:
            self.min_tokens = min(self.min_tokens, tokens)
            offload_inputs_from(self.layers, self.min_tokens)
        elif not offload_embedding(self.embedding):
            self.obstacles[part] = "the driver cannot pin them"
            return
        if part not in self.offloaded:
            release_cached_memory(self.traits.device)  # A graph's capture cannot use cached memory.
        self.offloaded.add(part)

    def _obstacles(self) -> dict[str, str | None]:
        """Return why each part has to stay on the device, or None."""
        embeddings = embedding_obstacle(self.model)
        if any(weight.requires_grad for weight in self.embedding.parameters()):
            embeddings = "they are trained"
        elif current_record(self.model).vocab_size is not None:
            embeddings = "they were resized, and are saved with the adapter"
        optimizer = (
            None if optimizer_state.can_offload(self.optimizer) else "it is not torch's AdamW, chosen by `optim`"
        )
        if self.traits.is_sharded:
            embeddings = optimizer = "the model is sharded"
        activations = None if self.layers else "`activation_checkpointing` is off"
        return {EMBEDDINGS: embeddings, OPTIMIZER: optimizer, ACTIVATIONS: activations}
