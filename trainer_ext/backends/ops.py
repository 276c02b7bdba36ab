"""Send each operation to its Triton kernel or to its PyTorch twin, as the capability table says."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..kernels import draw as draw_twin
from ..kernels import experts_torch, packed, pages, rotary
from ..kernels.operands import Activation, Projection, Weight
from ..kernels.tables import load_tiles
from ..kernels.tiles import Chip, Shape, Tiles
from ..messages import say_once
from .capabilities import capability, chip, choose_backend
from .device import detect, user_tables

if TYPE_CHECKING:
    from ..kernels.experts_triton import Launcher

_rehearsals: set[Any] = set()


@cache
def uses_triton(device: torch.device) -> bool:
    found = detect(device)
    choice = choose_backend(found, "bf16")
    if choice.backend == "torch":
        say_once(f"Running on {found}: {choice.reason}.")
    return choice.backend == "triton"


def has_graphs(device: torch.device) -> bool:
    return uses_triton(device) and capability(detect(device)).graphs


@cache
def _chip(device: torch.device) -> Chip:
    return chip(detect(device))


def table_format(weight_format: str, dtype: torch.dtype) -> str:
    if weight_format in ("plain", "bf16"):
        return "fp32" if dtype == torch.float32 else "bf16"
    return weight_format


def _launcher(x: Tensor, weight: Weight, experts: int, width: int, depth: int, fp8_activations: bool) -> "Launcher":
    from ..kernels.experts_triton import Launcher

    shape = Shape(experts, width, depth, table_format(weight.format, x.dtype))
    return Launcher(_tiles(shape, x.device, x.itemsize), fp8_activations)


@cache
def _tiles(shape: Shape, device: torch.device, itemsize: int) -> Tiles:
    return load_tiles(shape, _chip(device), itemsize, user_tables())


def _rehearsed(op: Callable[..., Tensor], side: Projection, x: Tensor, *rest: Any, **unrehearsed: Any) -> Tensor:
    """Toy layers are left to compile what they use."""
    shape, lora = side.weight.data.shape, side.lora
    kind = shape, side.weight.format, x.dtype, lora and lora.a.shape, torch.is_grad_enabled(), rest[-1].fp8_activations
    if kind not in _rehearsals:
        _rehearsals.add(kind)
        if shape[1] * shape[2] >= 2**18:
            from ..kernels.rehearsal import rehearse

            rehearse(op, x, *rest)
    return op(x, *rest, **unrehearsed)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation,
    fp8_activations: bool = False, before_output: Callable[[], None] | None = None,
) -> Tensor:  # fmt: skip
    if not uses_triton(x.device):
        return experts_torch.experts(x, ids, weights, up, down, activation, fp8_activations)
    from ..kernels import experts_triton

    count, _, width = down.weight.shape
    with torch.accelerator.device_index(x.device.index):
        run = _launcher(x, down.weight, count, width, 0, fp8_activations)
        operands = x, ids, weights, up, down, activation, run
        return _rehearsed(experts_triton.experts, up, *operands, before_output=before_output)


def dense(x: Tensor, projection: Projection, fp8_activations: bool = False) -> Tensor:
    """A frozen projection with one matrix, on [..., in]."""
    rows, (_, width, depth) = x.reshape(-1, x.shape[-1]), projection.weight.shape
    if uses_triton(x.device):
        from ..kernels import experts_triton

        with torch.accelerator.device_index(x.device.index):
            run = _launcher(x, projection.weight, 0, width, depth, fp8_activations)
            y = _rehearsed(experts_triton.dense, projection, rows, projection, run)
    else:
        y = experts_torch.projector(projection, fp8_activations)(rows, 0)
    return y.view(*x.shape[:-1], width)


def paged_attention(device: torch.device) -> Callable[..., Tensor]:
    if not uses_triton(device):
        return pages.paged_attention
    from ..kernels import pages_triton

    return partial(pages_triton.paged_attention, chip=_chip(device))


def draw(scores: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    if not uses_triton(scores.device):
        return draw_twin.draw(scores, keys, positions)
    from ..kernels import draw_triton

    with torch.accelerator.device_index(scores.device.index):
        return draw_triton.draw(scores, keys, positions)


def log_totals(scores: Tensor) -> Tensor:
    if not uses_triton(scores.device):
        return scores.logsumexp(1)
    from ..kernels import draw_triton

    with torch.accelerator.device_index(scores.device.index):
        return draw_triton.log_totals(scores)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: rotary.Norms | None) -> tuple[Tensor, Tensor]:
    if not uses_triton(query.device):
        return rotary.rotate(query, key, cos, sin, norms)
    from ..kernels import rotary_triton

    with torch.accelerator.device_index(query.device.index):
        return rotary_triton.rotate(query, key, cos, sin, norms, _chip(query.device))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if torch.is_grad_enabled() or not uses_triton(x.device):
        return torch.rms_norm(x, weight.shape, weight, epsilon)
    from ..kernels import norm_triton

    with torch.accelerator.device_index(x.device.index):
        return norm_triton.rms_norm(x, weight, epsilon, _chip(x.device))


def sum_and_norm(x: Tensor, addend: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """For a GPU that runs the kernels."""
    from ..kernels import norm_triton

    with torch.accelerator.device_index(x.device.index):
        return norm_triton.sum_and_norm(x, addend, weight, epsilon, _chip(x.device))


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For a GPU that runs the kernels."""
    from ..kernels import top_k_triton

    with torch.accelerator.device_index(scores.device.index):
        return top_k_triton.top_k(scores, k)


def route(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a GPU that runs the kernels."""
    from ..kernels import router_triton

    with torch.accelerator.device_index(logits.device.index):
        return router_triton.route(logits, *rest)


@cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(x: Tensor, *layers: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Each layer's output. In decode's graph they become parallel branches: one alone cannot fill the chip."""
    if torch.is_grad_enabled() or not (x.is_cuda and len(x) <= 512 and torch.cuda.is_current_stream_capturing()):
        return [layer(x) for layer in layers]
    main, outputs = torch.cuda.current_stream(), []
    sides = [_side_stream(x.device, number) for number in range(len(layers) - 1)]
    for stream, layer in zip(sides, layers[1:], strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            outputs.append(layer(x))
    outputs.insert(0, layers[0](x))
    for stream in sides:
        main.wait_stream(stream)
    return outputs


def packed_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    width = query.shape[2]
    fits = query.itemsize == 2 and value.shape[2] <= width <= 256 and width % 8 == 0
    if fits and capability(detect(query.device)).flash_attention:
        return packed.flash_attention(query, key, value, *rest)
    if not query.is_cpu:
        say_once(f"The update attends row by row, which is slower: FlashAttention is not used for {query.dtype} here.")
    return packed.looped_attention(query, key, value, *rest)
