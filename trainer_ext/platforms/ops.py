"""Send each op to its Triton kernel or to its PyTorch reference, as the capability table says.

Kernels are imported on first use, because Triton may not be installed.
"""

import logging
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from ..kernels import linear_ref, logprobs_ref, sampling_ref
from ..kernels.gemm.config import LayerShape, table_format
from ..kernels.moe import fused_moe_ref
from ..kernels.operands import Activation, DeviceInfo, Projection
from ..log import log_once
from .capabilities import capability, choose_backend, device_info
from .device import detect
from .gemm_selection import gemm_selector

if TYPE_CHECKING:
    from ..kernels.gemm.dispatch import GemmDispatcher

# Smaller matrices are those of toy models, which are left to compile only the kernels that they use.
MIN_WEIGHTS_FOR_WARMUP = 2**18
# The largest decode batch. With more tokens, one GEMM has enough tiles to fill the GPU.
MAX_TOKENS_FOR_PARALLEL_STREAMS = 512

Output = TypeVar("Output")

_warmed_up: set[Hashable] = set()
# The running layer's number in each of the calls of `run_on_parallel_streams` around it.
_branch: ContextVar[tuple[int, ...]] = ContextVar("branch", default=())


@cache
def uses_triton(device: torch.device) -> bool:
    """Return whether the kernels run on `device`. If not, log why."""
    found = detect(device)
    choice = choose_backend(found, "bf16")
    if choice.backend == "torch":
        # On a CPU nothing else was to be expected.
        log_once(f"Running on {found}: {choice.reason}.", logging.INFO if device.type == "cpu" else logging.WARNING)
    return choice.backend == "triton"


def has_graphs(device: torch.device) -> bool:
    """Return whether the ops can be captured in CUDA graphs on `device`."""
    return uses_triton(device) and capability(detect(device)).graphs


@cache
def kernel_device_info(device: torch.device) -> DeviceInfo:
    return device_info(detect(device))


@cache
def _gemm_dispatcher(
    shape: LayerShape, device: torch.device, itemsize: int, fp8_activations: bool, batch_invariant: bool
) -> "GemmDispatcher":
    from ..kernels.gemm.dispatch import GemmDispatcher

    info = kernel_device_info(device)
    return GemmDispatcher(gemm_selector(shape, info, itemsize, batch_invariant), info, fp8_activations)


def _needs_warmup(x: Tensor, projection: Projection, gemm: "GemmDispatcher", *variant: Hashable) -> bool:
    """Return true the first time that a layer of this kind and `variant` runs, with or without gradients."""
    weight, lora, bias = projection
    shape = weight.data.shape
    lora_shape = lora.a.shape if lora else None
    kind = shape, weight.format, lora_shape, bias is None, x.dtype, gemm, variant, torch.is_grad_enabled()
    if kind in _warmed_up:
        return False
    _warmed_up.add(kind)
    return shape[1] * shape[2] >= MIN_WEIGHTS_FOR_WARMUP


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    fp8_activations: bool = False,
    before_output: Callable[[], None] | None = None,
    batch_invariant: bool = False,
    padding_mask: Tensor | None = None,
) -> Tensor:
    """Apply the routed experts to `x` [T, hidden]. `kernels/moe/fused_moe.py` describes the op."""
    if not uses_triton(x.device):
        if padding_mask is not None:
            topk_ids = topk_ids.masked_fill(padding_mask, up.weight.shape[0])
        return fused_moe_ref.fused_moe(x, topk_ids, topk_weights, up, down, activation.__call__, fp8_activations)
    from ..kernels.moe.fused_moe import fused_moe as op

    with torch.accelerator.device_index(x.device.index):
        operands = x, topk_ids, topk_weights, up, down, activation
        gemm = moe_dispatcher(*operands, fp8_activations, batch_invariant, padding_mask)
        return op(*operands, gemm, padding_mask, before_output)


def moe_dispatcher(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    fp8_activations: bool,
    batch_invariant: bool,
    padding_mask: Tensor | None,
) -> "GemmDispatcher":
    """Return the dispatcher for a layer's experts. The first of its kind compiles the op for every batch size."""
    num_experts, _, intermediate_size = down.weight.shape
    shape = LayerShape(num_experts, intermediate_size, format=table_format(down.weight.format, x.dtype))
    gemm = _gemm_dispatcher(shape, x.device, x.itemsize, fp8_activations, batch_invariant)
    if _needs_warmup(x, up, gemm, activation, padding_mask is None):
        from ..kernels.moe.fused_moe import fused_moe as op
        from ..kernels.warmup import warmup

        warmup(op, x, topk_ids, topk_weights, up, down, activation, gemm, padding_mask)
    return gemm


def linear(x: Tensor, projection: Projection, fp8_activations: bool = False, batch_invariant: bool = False) -> Tensor:
    """Apply a frozen dense projection and its adapter, from [..., K] to [..., N]."""
    _, n, k = projection.weight.shape
    tokens = x.reshape(-1, x.shape[-1])
    if not uses_triton(x.device):
        return linear_ref.linear(tokens, projection, fp8_activations).view(*x.shape[:-1], n)
    from ..kernels.linear import linear as op

    shape = LayerShape(0, n, k, table_format(projection.weight.format, x.dtype))
    with torch.accelerator.device_index(x.device.index):
        gemm = _gemm_dispatcher(shape, x.device, x.itemsize, fp8_activations, batch_invariant)
        if _needs_warmup(x, projection, gemm):
            from ..kernels.warmup import warmup

            warmup(op, tokens, projection, gemm)
        return op(tokens, projection, gemm).view(*x.shape[:-1], n)


def act_and_mul(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    """Apply an MLP's activation to `gate` and `up` [..., N]. The device must run the kernels."""
    from ..kernels.moe.act_and_mul import act_and_mul as op

    n = gate.shape[-1]
    up = None if up is None else up.reshape(-1, n)
    with torch.accelerator.device_index(gate.device.index):
        return op(gate.reshape(-1, n), up, activation, kernel_device_info(gate.device)).view(gate.shape)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T + bias` as `kernels/logits.py` describes. The device must run the kernels."""
    from ..kernels.logits import logits as op

    with torch.accelerator.device_index(x.device.index):
        return op(x, weight, bias, dtype, kernel_device_info(x.device))


def logprob_ops(device: torch.device) -> ModuleType:
    """Return the module with `token_stats` and `logits_grad`."""
    if not uses_triton(device):
        return logprobs_ref
    from ..kernels import logprobs

    return logprobs


def gumbel_max_sample(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Sample a token from each row of softmax(`logits`), as a function of its seed and position."""
    if not uses_triton(logits.device):
        return sampling_ref.gumbel_max_sample(logits, seeds, positions)
    from ..kernels import sampling

    with torch.accelerator.device_index(logits.device.index):
        return sampling.gumbel_max_sample(logits, seeds, positions)


def logsumexp(logits: Tensor) -> Tensor:
    """Return `logits.logsumexp(1)`, without gradients."""
    if not uses_triton(logits.device):
        return logits.logsumexp(1)
    from ..kernels import sampling

    with torch.accelerator.device_index(logits.device.index):
        return sampling.logsumexp(logits)


@cache
def _side_stream(device: torch.device, branch: tuple[int, ...]) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def run_on_parallel_streams(x: Tensor, *layers: Callable[[Tensor], Output]) -> list[Output]:
    """Return each layer's output for `x`. In a decode graph they become parallel branches: one cannot fill the GPU.

    Anywhere else they run in order. Calls may nest. A side stream always forks from and joins the same branch, so the
    allocator can reuse its memory only after that branch's readers.
    """
    is_small_capture = (
        x.is_cuda
        and x.shape[:-1].numel() <= MAX_TOKENS_FOR_PARALLEL_STREAMS
        and torch.cuda.is_current_stream_capturing()
    )
    if torch.is_grad_enabled() or not is_small_capture:
        return [layer(x) for layer in layers]
    main_stream = torch.cuda.current_stream()
    branches = [(*_branch.get(), number) for number in range(len(layers))]
    side_streams = [_side_stream(x.device, branch) for branch in branches[1:]]
    outputs = []
    for stream, branch, layer in zip(side_streams, branches[1:], layers[1:], strict=True):
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            outputs.append(_run_branch(branch, layer, x))
    outputs.insert(0, _run_branch(branches[0], layers[0], x))
    for stream in side_streams:
        main_stream.wait_stream(stream)
    return outputs


def _run_branch(branch: tuple[int, ...], layer: Callable[[Tensor], Output], x: Tensor) -> Output:
    token = _branch.set(branch)
    try:
        return layer(x)
    finally:
        _branch.reset(token)
