"""In decode, run the linear layers that read one input as a single GEMM, though their weights are stored apart."""

from collections.abc import Callable

from torch import Tensor

from ..kernels.operands import Projection
from ..kernels.pending_sum import PendingSum
from ..platforms import decode_ops, ops
from .forward_batch import current_batch
from .linear import Linear, uses_skinny_gemm
from .overrides import HFModule, can_bypass


def merged_linear(x: Tensor, *layers: HFModule) -> PendingSum | None:
    """Return the layers' outputs for `x` [..., K], side by side and with one row a token. None if they cannot merge."""
    projections = [_plain_projection(layer, x) for layer in layers]
    if None in projections:
        return None
    return decode_ops.skinny_linear(x.flatten(0, -2), [each for each in projections if each])


def run_linears(x: Tensor, *layers: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Return each layer's output for `x`: from one GEMM if they merge, and otherwise from parallel streams."""
    if merged := merged_linear(x, *layers):
        outputs = decode_ops.finished(merged).view(*x.shape[:-1], -1)
        return list(outputs.split(output_widths(*layers), -1))
    return ops.run_on_parallel_streams(x, *layers)


def output_widths(*layers: HFModule) -> list[int]:
    return [layer.out_features for layer in layers]


def _plain_projection(layer: HFModule, x: Tensor) -> Projection | None:
    """Return the operands of a layer that is nothing but a projection, with or without an adapter."""
    batch = current_batch()
    if batch is None or not batch.is_decode:
        return None
    lora = batch.lora_weights.get(layer)
    base = layer.base_layer if lora else layer
    is_plain = type(base) is Linear and can_bypass(layer) and base.weight.dtype == x.dtype
    return base.projection(lora) if is_plain and uses_skinny_gemm(base.weight) else None
