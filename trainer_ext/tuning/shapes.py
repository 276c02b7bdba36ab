"""The layer shapes of a model, read from its skeleton."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from ..kernels.gemm.config import LayerShape
from ..kernels.operands import Activation
from ..layers.experts import is_experts
from ..layers.parameter_ref import ParameterRef
from ..loading.quantize import kernel_weights
from ..loading.source import experts_per_token
from ..models.patch import fused_activation
from ..parallel.shard_experts import check_divisible
from ..platforms.ops import table_format


@dataclass(frozen=True)
class Layer:
    """A table's shape, and what else it takes to run it. A dense layer has only the shape."""

    shape: LayerShape
    hidden: int = 0
    top_k: int = 1
    activation: Activation | None = None


def layers_of(model: PreTrainedModel, formats: dict[str, str], ranks: int = 1) -> list[Layer]:
    """Return the model's layers, experts first. Those that share a table are listed once.

    `formats` gives the format of each quantized weight, by name. `ranks` divide the experts.
    """
    if ranks > 1:
        check_divisible(model, ranks)
    found = {}
    for name in kernel_weights(model):
        format = table_format(formats.get(name, "bf16"), model.dtype)
        slot = ParameterRef.of(model, name)
        count, rows, columns = slot.stack_shape
        if not is_experts(slot.module):
            layer = Layer(LayerShape(0, rows, columns, format))
        elif slot.attribute == "down_proj" and (activation := fused_activation(slot.module)):
            top_k = experts_per_token(slot.module.config, default=min(count, 2))
            layer = Layer(LayerShape(count // ranks, columns, 0, format), rows, top_k, activation)
        else:
            continue
        found[layer.shape] = layer
    return sorted(found.values(), key=lambda layer: not layer.shape.num_experts)
