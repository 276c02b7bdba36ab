"""Find out, by running a few tokens, whether a model computes the same on our attention backends and our LM head."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ..kernels.attention.varlen import VarlenMetadata
from ..kernels.recurrent.segments import Segments
from ..kernels.sparse_attention.operands import IndexCacheSpec
from ..layers.attention import VarlenAttention
from ..layers.experts import experts_modules
from ..layers.forward_batch import ForwardBatch, UnsupportedAttention, set_forward_batch, stack_routes
from ..layers.indexer import INDEXER_INPUTS, index_cache_spec
from ..layers.lm_head import LMHead
from ..layers.quantized_tensor import quantizes_activations
from ..layers.recurrent.varlen import VarlenRecurrence
from ..parallel.fsdp import unsharded_per_layer
from .inspection import attention_layer_indices, attention_obstacle, is_batch_invariant, logit_transform, vocab_size_of
from .specs import spec_of

# What an attention module may pass to the registry's function. Our backends honor these, or they change nothing.
KNOWN_OPTIONS = {
    "scaling",
    "sliding_window",
    "s_aux",
    "softcap",
    "indexer_inputs",
    "dropout",
    "position_ids",
    "use_cache",
    "is_causal",
    "return_dict",
}
# The comparison runs two sequences of LENGTH tokens, whose first PREFIX are the same.
LENGTH = 12
PREFIX = 5
# Mean relative errors that rounding alone stays well under. The head rounds once, and the backbone in every layer.
FP32_TOLERANCE = 5e-3
HEAD_TOLERANCE = 0.02
BACKBONE_TOLERANCE = 0.1


class AttentionShape(NamedTuple):
    """What one layer hands to attention."""

    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype


@dataclass
class AttentionTrace:
    """What one token through the model showed. `route_shape` is MoE layers and top-k, if routes can be recorded."""

    shapes: dict[int, AttentionShape] = field(default_factory=dict)
    indexers: dict[int, IndexCacheSpec] = field(default_factory=dict)
    route_shape: tuple[int, int] | None = None


@dataclass(frozen=True)
class Obstacles:
    """Why the model cannot use our LM head, or the packed rows of the engine and the update. None where it can."""

    head: str | None
    packing: str | None


_obstacles: WeakKeyDictionary[PreTrainedModel, Obstacles] = WeakKeyDictionary()


def probe(model: PreTrainedModel) -> Obstacles:
    """Return the model's obstacles. The first call runs forwards, so every rank must make it."""
    if model not in _obstacles:
        with _inference(model):
            _obstacles[model] = _find_obstacles(model)
    return _obstacles[model]


def run_backbone(model: PreTrainedModel, batch: ForwardBatch, **inputs: Any) -> ModelOutput:
    """Run the model without its LM head, under `batch`."""
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        inputs.setdefault("output_router_logits", False)
    with set_forward_batch(replace(batch, batch_invariant=is_batch_invariant(model)), config):
        return model.base_model(**{**inputs, "use_cache": False})


def trace_attention(model: PreTrainedModel) -> AttentionTrace:
    """Send one token through the model, and note what its attention layers ask for. Raises UnsupportedAttention."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    trace = AttentionTrace()

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        index = getattr(module, "layer_idx", None)
        if index is None or index in trace.shapes or len(key) != 1:
            raise UnsupportedAttention("its attention layers do not each keep their own keys")
        for name, option in options.items():
            if option is not None and option is not False and name not in KNOWN_OPTIONS:
                raise UnsupportedAttention(f"its attention takes `{name}`")
        sliding = layer_types[index] == "sliding_attention" if layer_types else getattr(config, "sliding_window", None)
        if bool(sliding) != bool(options.get("sliding_window")):
            raise UnsupportedAttention("its sliding window exists only in its mask")
        trace.shapes[index] = AttentionShape(key.shape[1], key.shape[2], value.shape[2], query.dtype)
        if INDEXER_INPUTS in options:
            trace.indexers[index] = index_cache_spec(module, options)
        return query.new_zeros(1, query.shape[1], value.shape[2])

    zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    batch = ForwardBatch(attention, recurrence=lambda op, *inputs: op.empty_output(*inputs).zero_())
    run_backbone(model, batch, input_ids=zero, position_ids=zero)
    if len(trace.shapes) != len(attention_layer_indices(model)):
        raise UnsupportedAttention("some of its layers do not use transformers' attention registry")
    if _routes_are_complete(model, batch):
        trace.route_shape = len(batch.routes.used), batch.routes.used[0].shape[1]
    return trace


@contextmanager
def _inference(model: PreTrainedModel) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        no_autocast = torch.autocast(model.device.type, enabled=False)
        with torch.no_grad(), no_autocast, torch.random.fork_rng(devices=[]), unsharded_per_layer(model):
            yield
    finally:
        for module in training:
            module.training = True


def _find_obstacles(model: PreTrainedModel) -> Obstacles:
    is_tested = spec_of(model.config).tested and type(model).__module__.startswith("transformers.models.")
    own = None if is_tested else _OwnForward(model)
    if own and (reason := own.head_obstacle()):
        return Obstacles(reason, reason)
    if reason := attention_obstacle(model):
        return Obstacles(None, reason)
    try:
        trace_attention(model)
        reason = own.packing_obstacle() if own else None
    except UnsupportedAttention as error:
        reason = str(error)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        if is_tested:
            raise
        reason = f"its forward fails on our attention, with {error!r:.200}"
    return Obstacles(None, reason)


def _routes_are_complete(model: PreTrainedModel, batch: ForwardBatch) -> bool:
    return 0 < len(batch.routes.used) == len(list(experts_modules(model)))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the mean over tokens."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    return errors.mean().item()


class _OwnForward:
    """The model's own forward over two short sequences, for our paths to be compared with."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        generator = torch.Generator().manual_seed(0)
        # Ids near the end of a vocabulary are often placeholders for images, or were never trained.
        self.input_ids = torch.randint(vocab_size_of(model) // 2, (2, LENGTH), generator=generator).to(model.device)
        self.input_ids[1, :PREFIX] = self.input_ids[0, :PREFIX]
        self.batch = ForwardBatch()
        outputs: list[ModelOutput] = []
        with (
            model.base_model.register_forward_hook(lambda module, inputs, output: outputs.append(output)),
            set_forward_batch(self.batch, model.config.get_text_config()),
        ):
            # The class's forward: a trainer wraps the instance's in autocast.
            self.logits = type(model).forward(model, input_ids=self.input_ids, use_cache=False).logits.flatten(0, 1)
        hidden = getattr(outputs[-1], "last_hidden_state", None) if outputs else None
        self.hidden = None if hidden is None else hidden.flatten(0, 1)
        self.is_fp32 = all(
            weight.dtype == torch.float32 and not quantizes_activations(weight) for weight in model.parameters()
        )

    def head_obstacle(self) -> str | None:
        head = self.model.get_output_embeddings()
        if self.hidden is None or head is None or self.hidden.shape[1:] != head.weight.shape[1:]:
            return "it is not a backbone followed by an LM head"
        head = LMHead.of(head, logit_transform(self.model))
        logits = head.logits(self.hidden)
        tolerance = FP32_TOLERANCE if self.is_fp32 else HEAD_TOLERANCE
        if logits.shape != self.logits.shape or _relative_error(logits.to(self.logits.device), self.logits) > tolerance:
            return "it computes its logits in a way of its own"
        return None

    def packing_obstacle(self) -> str | None:
        """Run both sequences in one row, with their prefix once and on the same routes."""
        assert self.hidden is not None
        device = self.model.device
        sources = torch.cat([torch.arange(LENGTH), torch.arange(LENGTH + PREFIX, 2 * LENGTH)]).to(device)
        lengths = [PREFIX, LENGTH - PREFIX, LENGTH - PREFIX]
        prefixes = [None, 0, 0]
        routes = stack_routes(self.batch.routes.used)[sources] if _routes_are_complete(self.model, self.batch) else None
        batch = ForwardBatch(
            VarlenAttention(VarlenMetadata.build(lengths, prefixes, device)),
            VarlenRecurrence(Segments.build(lengths, prefixes, device)),
            forced_routes=routes,
        )
        inputs = {"input_ids": self.input_ids.flatten()[None, sources], "position_ids": sources[None] % LENGTH}
        hidden = run_backbone(self.model, batch, **inputs).last_hidden_state
        error = _relative_error(hidden[0], self.hidden[sources])
        if not error <= (FP32_TOLERANCE if self.is_fp32 else BACKBONE_TOLERANCE):
            return f"its output on packed sequences is {error:.0%} off its own forward"
        return None
