"""Piecewise CUDA graphs: replay decoder layers, at sizes where the host cannot keep up.

Attention and recurrences stay outside the graphs.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.decoder_layer import decoder_layer_forward, is_capturable, layer_body
from ..layers.forward_batch import ForwardBatch, current_batch
from ..layers.lm_head import LM_HEAD_BYTES
from ..layers.overrides import HFModule, has_foreign_hooks, override_of
from ..layers.recompute import saving_inputs
from ..layers.routing_replay import RouterHooks, router_hooks
from ..log import log_once
from ..models.inspection import base_model, decoder_layers, experts_per_token
from ..models.specs import spec_of
from ..platforms import ops
from ..platforms.memory import free_memory, release_cached_memory
from .arguments import extract_tensors
from .capture import GraphCapturer
from .guards import all_modules, arguments_obstacle, capture_obstacle, checkpoints_plainly, fingerprint
from .segments import GraphedLayer, GraphSegments, LayerCall, StaticInputs
from .tracer import LayerTracer, TrainedWeightInOp, WeightLocation, output_collector

# A forward is padded to the next of these numbers of tokens. Each costs a capture of every layer, which larger
# forwards would not earn back: they hardly wait for the host.
# Rows that share a prompt each run its last token again, so batches of round lengths end just past a round number.
CAPTURE_SIZES = (512, 1024, *(128 + size for size in (2048, 3072, 4096, 5120, 6144, 8192, 9216, 10240, 12288)))
MAX_MULTIPLY_ADDS = 1e12  # Tokens times active weights. Past this a layer keeps the GPU busy anyway.
MAX_STATES = 3  # Of one layer: the policy with gradients, the policy without, and the reference.
MIN_SPARE_TO_KEEP_SMALLER = 8 * 2**30  # For the optimizer's state and the KV cache, which may be yet to come.
MIN_FREE_FOR_PREFILL_GRAPHS = 8 * 2**30  # With less, the KV cache has more use for their memory.


class _GraphKey(NamedTuple):
    size: int
    with_grad: bool
    arguments: str
    tensors: tuple[tuple[torch.Size, torch.dtype, bool], ...]
    forced_routes_dtype: torch.dtype | None
    with_router_logits: bool


@dataclass
class _LayerState:
    """What is known of a layer for as long as its `guards` stay the same. Layers of one `kind` use the same kernels."""

    guards: list[Any]
    obstacle: str | None
    max_tokens: float
    trained: list[WeightLocation]
    router: RouterHooks | None
    kind: tuple[Any, ...]
    graphs: dict[_GraphKey, GraphSegments] = field(default_factory=dict)


class PiecewiseGraphRunner:
    """A layer runner for forwards of up to `max_tokens`, without gradients.

    With `training`, it is for a model in training mode, and also takes forwards with gradients under activation
    checkpointing. All its graphs work in the same memory.

    Whether a forward is replayed never depends on what ran before it, so a resumed run repeats exactly.
    """

    def __init__(self, training: bool, max_tokens: float = math.inf) -> None:
        self.training = training
        self.max_tokens = max_tokens
        self.layers: dict[nn.Module, list[_LayerState]] = {}  # The last one used comes last.
        # By kind of layer and key, once such a layer has been warmed up: tensors like its splitting ops' outputs.
        self.op_outputs: dict[tuple[Any, _GraphKey], list[Tensor]] = {}
        self.capturer: GraphCapturer | None = None
        self.static: StaticInputs | None = None

    def __call__(self, layer: HFModule, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = self._replay(layer, hidden_states, (args, kwargs)) if self._applies(layer) else None
        return layer_body(layer)(layer, hidden_states, *args, **kwargs) if output is None else output

    def _applies(self, layer: HFModule) -> bool:
        if not is_capturable(layer):
            return False
        if torch.is_grad_enabled():
            return self.training
        # Buffers that were made in inference mode would be of no use to a backward.
        return not self.training or (layer.training and not torch.is_inference_mode_enabled())

    def _replay(self, layer: HFModule, x: Tensor, arguments: Any) -> Tensor | None:
        """Return the layer's output, or None if it has to run eagerly."""
        batch = current_batch()
        assert batch is not None
        submodules = all_modules(layer)[1:]
        state = self._state(layer, submodules, batch, x.dtype)
        num_tokens = x.shape[:2].numel()
        size = next((size for size in CAPTURE_SIZES if size >= num_tokens), None)
        if size is None or size > min(state.max_tokens, self.max_tokens):
            self._release_if_short_of_memory(layer, x)
            return None
        template, tensors, constants = extract_tensors(arguments)
        if reason := self._call_obstacle(layer, submodules, batch, x) or state.obstacle:
            return _refuse(reason)
        if reason := arguments_obstacle(tensors, constants, num_tokens):
            return _refuse(reason)

        inputs = [x, *tensors]
        collected = output_collector.get() or {}
        forced_routes = batch.routes_to_force(state.router.layer) if state.router else None
        call = LayerCall(batch.attention, batch.recurrence, forced_routes)
        key = _GraphKey(
            size=size,
            with_grad=torch.is_grad_enabled(),
            arguments=repr(template),
            tensors=tuple((tensor.shape[2:], tensor.dtype, tensor.requires_grad) for tensor in tensors),
            forced_routes_dtype=None if forced_routes is None else forced_routes.dtype,
            with_router_logits="router_logits" in collected,
        )
        with torch.autocast(x.device.type, enabled=False), torch.accelerator.device_index(x.device.index):
            try:
                segments = state.graphs.get(key) or self._capture(layer, state, batch, template, inputs, call, key)
            except TrainedWeightInOp:
                state.obstacle = "their attention or recurrence reads a trained weight"
                return _refuse(state.obstacle)
            weights = [module._parameters[name] for module, name in state.trained]
            with saving_inputs(layer, x):
                output, *router_logits = GraphedLayer.apply(segments, call, *inputs, *weights)
        if router_logits:
            collected["router_logits"] += router_logits
        if state.router:
            used, preferred = map(segments.copy_of, segments.routes)
            batch.routes.record(state.router.layer, used, preferred, state.router.num_experts)
        return output[None]

    def _call_obstacle(self, layer: HFModule, submodules: list[HFModule], batch: ForwardBatch, x: Tensor) -> str | None:
        """Return an obstacle that the guards do not cover, and that is therefore looked for on every call."""
        if batch.attention is None:
            return "the batch is not packed"
        if torch.is_grad_enabled() and not checkpoints_plainly(layer):
            return "that takes plain activation checkpointing"
        if torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype:
            return "autocast changes their dtype"
        return "they have hooks" if has_foreign_hooks(submodules) else None

    def _state(
        self, layer: HFModule, submodules: list[HFModule], batch: ForwardBatch, dtype: torch.dtype
    ) -> _LayerState:
        trained = [
            (module, name)
            for module in (submodules if torch.is_grad_enabled() else ())
            for name, weight in module._parameters.items()
            if weight is not None and weight.requires_grad
        ]
        modes = [module.training for module in submodules]
        guards = [dtype, batch.batch_invariant, trained, modes, fingerprint(submodules, batch.lora_weights)]
        states = self.layers.setdefault(layer, [])
        index = next((index for index, state in enumerate(states) if state.guards == guards), None)
        if index is None:
            weights = ((weight.shape, weight.requires_grad) for weight in layer.parameters())
            state = _LayerState(
                guards=guards,
                obstacle=capture_obstacle(layer, submodules, dtype),
                max_tokens=MAX_MULTIPLY_ADDS / _active_weights(layer),
                trained=trained,
                router=next(filter(None, map(router_hooks, submodules)), None),
                kind=(dtype, *map(type, submodules), *weights),
            )
        else:
            state = states.pop(index)
        states.append(state)
        del states[:-MAX_STATES]
        return state

    def _capture(
        self,
        layer: HFModule,
        state: _LayerState,
        batch: ForwardBatch,
        template: Any,
        inputs: list[Tensor],
        call: LayerCall,
        key: _GraphKey,
    ) -> GraphSegments:
        # A larger size cannot use the memory of the smaller ones, so they stay only if there is plenty.
        self._release_if_short_of_memory(layer, inputs[0], spare=MIN_SPARE_TO_KEEP_SMALLER)
        # A pool ends with its last graph.
        if self.capturer is None or not any(each.graphs for each in self._all_states()):
            self._release()
            self.capturer = GraphCapturer(inputs[0].device)
        if self.static is None or key.size > self.static.capacity:
            # Earlier graphs keep their own buffers. It takes new warm-ups to allocate these outside the pool.
            self.static = StaticInputs(key.size, inputs[0].device)
            self.op_outputs.clear()
        tracer = LayerTracer(
            layer=layer,
            batch=batch,
            template=template,
            inputs=inputs,
            call=call,
            static=self.static,
            size=key.size,
            trained=state.trained if key.with_grad else None,
            moe_layer=state.router.layer if state.router else 0,
            with_router_logits=key.with_router_logits,
        )
        if (state.kind, key) not in self.op_outputs:
            self.op_outputs[state.kind, key] = tracer.warm_up()
            # The pool may have to grow for this kind of layer, and a capture cannot take back the warm-up's memory.
            release_cached_memory(inputs[0].device)
        with self.capturer.capture() as graph_break:
            segments = tracer.capture(self.op_outputs[state.kind, key], graph_break)
        segments.release_outputs(self.capturer.weak_view)
        state.graphs[key] = segments
        return segments

    def _all_states(self) -> list[_LayerState]:
        return [state for states in self.layers.values() for state in states]

    def _release(self) -> None:
        self.static = None
        self.capturer = None
        self.op_outputs.clear()
        for state in self._all_states():
            state.graphs.clear()

    def _release_if_short_of_memory(self, layer: HFModule, x: Tensor, spare: int = 0) -> None:
        """Give the graphs' memory to a batch that is too large for them, if it would leave under `spare` bytes."""
        num_tokens = x.shape[:2].numel()
        # Within their capacity, the graphs may serve this forward's other kinds of layer.
        if self.capturer is None or self.static is None or num_tokens <= self.static.capacity:
            return
        saved_inputs = layer.config.num_hidden_layers * x.nbytes if self.training else 0
        # Twice what the graphs take for as many tokens, since the allocator packs eager tensors less tightly.
        workspace = 2 * self.capturer.reserved_bytes * num_tokens / self.static.capacity
        if free_memory(x.device) < saved_inputs + workspace + LM_HEAD_BYTES + spare:
            self._release()


def supports_piecewise_graphs(model: nn.Module, device: torch.device, is_sharded: bool) -> bool:
    """Return whether a runner could replay this model's layers."""
    base = base_model(model)
    is_patched = any(override_of(layer) is decoder_layer_forward for layer in decoder_layers(base))
    if not (ops.has_graphs(device) and is_patched and spec_of(base.config).piecewise_graphs):
        return False  # `patch_model` has said so.
    if is_sharded:
        log_once("A sharded model's layers do not run from CUDA graphs, so small batches wait for the host.")
    return not is_sharded


def new_prefill_runner(free_bytes: int, max_tokens: float = math.inf) -> PiecewiseGraphRunner | None:
    """Return a runner for prefill, unless memory is short."""
    if free_bytes < MIN_FREE_FOR_PREFILL_GRAPHS:
        log_once("GPU memory is short, so prefill does not run from CUDA graphs, and waits for the host.")
        return None
    return PiecewiseGraphRunner(training=False, max_tokens=max_tokens)


def _refuse(reason: str) -> Tensor | None:
    log_once(f"Layers do not run from CUDA graphs, so small batches wait for the host: {reason}.")
    return None


def _active_weights(layer: HFModule) -> float:
    """Return how many frozen weights one token is multiplied by."""
    top_k = experts_per_token(layer.config, 0)
    frozen = (weight for name, weight in layer.named_parameters() if ".lora_" not in name)
    return sum(weight.numel() * (top_k / len(weight) if weight.ndim == 3 else 1) for weight in frozen)
