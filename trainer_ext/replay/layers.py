"""Run a model's decoder layers from CUDA graphs, at sizes where the host could not launch their kernels in time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.device import free_memory
from ..backends.graphs import Recorder
from ..layers.forwards import is_stock, with_forwards
from ..layers.fused_attention import mixer
from ..layers.marks import fingerprint, walk
from ..layers.routing import current_routing, router_hooks
from ..messages import say_once
from .pieces import Call, Inputs, Pieces, Play, collector, trace
from .suitable import LAYERS, active_weights, checkpoints_plainly, is_watched, obstacle

SIZES = (512, 1024, 2048, 3072, 4096, 6144, 8192, 10240, 12288)
MOST_PRODUCTS = 7e11  # Tokens times active weights. Past this a layer keeps the GPU busy anyway.
HEAD_BYTES = 2 * 2**30


@dataclass
class _Layer:
    """What is known of a layer for as long as `marks` stay the same."""

    marks: list[Any]
    obstacle: str | None
    most_tokens: float
    trained: list[tuple[Any, str]]
    router: Any
    kind: tuple[Any, ...]
    recordings: dict[Any, Pieces] = field(default_factory=dict)


class LayerGraphs:
    """For forwards under activation checkpointing if `training`, and otherwise for those without gradients.

    Whether a forward is played from graphs never depends on what ran before it, so a resumed run repeats exactly.
    """

    def __init__(self, training: bool) -> None:
        self.training = training
        self.drop()

    def drop(self) -> None:
        self.layers: dict[Any, _Layer] = {}
        self.warm: set[Any] = set()
        self.recorder: Any = None
        self.inputs: Any = None

    @contextmanager
    def playing(self, model: Any) -> Iterator[None]:
        layers = getattr(model.get_decoder(), "layers", ())
        known = [layer for layer in layers if is_stock(layer, LAYERS) and "forward" not in vars(layer)]
        if not known:
            say_once(
                f"{type(model).__name__}'s layers do not run from CUDA graphs, so small batches wait for the host."
            )
        with with_forwards({layer: partial(self._forward, layer) for layer in known}):
            yield

    def _forward(self, layer: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        eager = partial(type(layer).forward, layer, hidden_states, *args, **options)
        if args or torch.is_grad_enabled() != self.training:
            return eager()
        batch, x, inner = hidden_states.shape[:2], hidden_states.flatten(0, 1), walk(layer)[1:]
        facts, size = self._facts(layer, inner, x.dtype), next((size for size in SIZES if size >= len(x)), None)
        if size is None or size > facts.most_tokens:
            self._make_room(layer, x)
            return eager()
        collected, mix = collector.get() or {}, mixer(layer.self_attn, hidden_states, options)
        if reason := self._passing_obstacle(layer, inner, x, collected, mix) or facts.obstacle:
            say_once(f"Layers do not run from CUDA graphs, so small batches wait for the host: {reason}.")
            return eager()

        routing, router = current_routing(), facts.router
        forced = routing.forced_at(router.layer) if routing and router else None
        call = Call(batch, options["position_embeddings"], mix, forced)  # type: ignore[arg-type]
        key = size, forced is not None and forced.dtype, "router_logits" in collected
        with torch.autocast(x.device.type, enabled=False), torch.accelerator.device_index(x.device.index):
            pieces = facts.recordings.get(key) or self._record(layer, facts, x, call, key)
            y, *logits = Play.apply(x, pieces, call, *(module._parameters[name] for module, name in facts.trained))
        if logits:
            collected["router_logits"] += logits
        if routing and router:
            chosen, preferred = (each.clone() for each in pieces.read("routes"))
            routing.record(router.layer, chosen, preferred, router.experts)
        return y.view_as(hidden_states)

    def _passing_obstacle(self, layer: Any, inner: list[Any], x: Tensor, collected: Any, mix: Any) -> str | None:
        if self.training and not checkpoints_plainly(layer):
            return "that takes plain activation checkpointing"
        if mix is None or "attentions" in collected:
            return "their attention is not SDPA or our own"
        if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype:
            return "autocast changes their dtype"
        return "they have hooks" if is_watched(inner) else None

    def _facts(self, layer: Any, inner: list[Any], dtype: torch.dtype) -> _Layer:
        weights = [(module, *item) for module in inner for item in module._parameters.items()] if self.training else []
        trained = [(module, name) for module, name, weight in weights if weight is not None and weight.requires_grad]
        marks = [dtype, trained, [module.training for module in inner], fingerprint(inner)]
        if layer not in self.layers or self.layers[layer].marks != marks:
            router = next(filter(None, map(router_hooks, inner)), None)
            kind = tuple((weight.shape, weight.requires_grad) for weight in layer.parameters())
            most = MOST_PRODUCTS / active_weights(layer)
            self.layers[layer] = _Layer(marks, obstacle(layer, inner, dtype), most, trained, router, kind)
        return self.layers[layer]

    def _record(self, layer: Any, facts: _Layer, x: Tensor, call: Call, key: Any) -> Pieces:
        size, _, logits = key
        # A larger size could not use the memory of the smaller ones, nor a pool whose last graph is gone.
        if not self.inputs or size > self.inputs.capacity or not any(e.recordings for e in self.layers.values()):
            self._drop_recordings()
            self.inputs, self.recorder = Inputs(size, x.device), Recorder(x.device)
        trained, index = facts.trained if self.training else None, facts.router.layer if facts.router else 0
        run = partial(trace, layer, x, call, self.inputs, size, trained, index, logits)
        if (facts.kind, key) not in self.warm:
            run(lambda *_: lambda: None)  # Loads the kernels, and makes the inputs.
            self.warm.add((facts.kind, key))
        with self.recorder.recording() as cut:
            pieces = facts.recordings[key] = run(cut)
        pieces.found = {name: list(map(self.recorder.window, found)) for name, found in pieces.found.items()}
        return pieces

    def _drop_recordings(self) -> None:
        self.inputs, self.recorder, self.warm = None, None, set()
        for facts in self.layers.values():
            facts.recordings.clear()

    def _make_room(self, layer: Any, x: Tensor) -> None:
        """A batch too large for the graphs may need their memory."""
        if self.recorder:
            kept = layer.self_attn.config.num_hidden_layers * x.nbytes * self.training
            if free_memory(x.device) < kept + 2 * self.recorder.held * len(x) / self.inputs.capacity + HEAD_BYTES:
                self._drop_recordings()
