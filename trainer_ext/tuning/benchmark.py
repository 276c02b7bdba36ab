"""Check and time the configs of one GEMM of one layer, on random operands."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ..kernels.gemm.config import GemmConfig, GemmRole
from ..kernels.gemm.dispatch import begin_gemm
from ..kernels.moe.permute import SortedTokens, moe_permute
from ..kernels.operands import DeviceInfo, Lora, Projection, Weight
from ..kernels.quant.quant_ref import dequantize, fake_quantize_activations, quantize
from .candidates import LORA_RANK
from .layer import Layer
from .timer import Timer

# The largest relative error of a row, against PyTorch in fp32.
TOLERANCE = 0.02
TOLERANCE_W8A8 = 0.04
# One timing has as many calls as multiply a tile of TILE_ROWS rows by this many weights: some hundred microseconds.
WEIGHTS_PER_TIMING = 2**30
TILE_ROWS = 128
MAX_CALLS = 8
# A layer with fewer weights than this has a copy for each call, so that none is found in L2.
MIN_WEIGHTS_FOR_ONE_COPY = 2**27
# The experts repeat this many matrices, because quantizing them all would be slow.
DISTINCT_MATRICES = 3
# Of an expert with more rows than this, the check takes a sample.
MAX_CHECKED_ROWS = 256


class GemmBenchmark:
    """Holds the weights. Call `make_inputs` for a batch size, and then `times_us` and `is_correct`."""

    def __init__(self, layer: Layer, role: GemmRole, device_info: DeviceInfo, device: torch.device) -> None:
        self.layer = layer
        self.role = role
        self.device_info = device_info
        self.device = device
        self.dtype = layer.dtype
        problem = layer.problem(role, 1, LORA_RANK)
        self.activation = problem.activation
        num_experts, rows, columns = problem.weight_shape
        self.k = rows if role.transposed else columns
        self.expert_size = rows * columns

        self.matrices = self._random_weight(min(num_experts, DISTINCT_MATRICES), rows, columns, problem.parts)
        self._dequantized: dict[int, Tensor] = {}
        repeated = torch.arange(num_experts, device=device) % DISTINCT_MATRICES
        is_small = num_experts * self.expert_size < MIN_WEIGHTS_FOR_ONE_COPY and device.type != "meta"
        self.projections = []
        for _ in range(MAX_CALLS if is_small else 1):
            weight = self.matrices.map(lambda tensor: tensor.index_select(0, repeated))
            if layer.column_major:
                weight = Weight(weight.data.mT.contiguous().mT)
            lora_a = self._random(num_experts, LORA_RANK, columns)
            lora_b = self._random(num_experts, LORA_RANK, rows)
            bias = self._random(num_experts, rows, 1)[..., 0] if problem.bias else None
            self.projections.append(Projection(weight, Lora(lora_a, lora_b, 1.0), bias))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype).mul_(shape[-1] ** -0.5)

    def _random_weight(self, count: int, rows: int, columns: int, parts: int) -> Weight:
        matrix = self._random(count, rows, columns)
        format = self.layer.shape.format
        return Weight(matrix) if format in ("bf16", "fp32") else quantize(matrix, format, parts)

    def make_inputs(self, num_tokens: int, max_calls: int = MAX_CALLS) -> None:
        """Make the input, and a routing for each timed call. A short GEMM gets several calls."""
        m = num_tokens * self.layer.top_k
        num_rows = num_tokens if self.role.gather else m
        self.x = torch.randn(num_rows, self.k, device=self.device, dtype=self.dtype)
        active_experts = min(m, max(1, self.layer.shape.num_experts))
        weights_per_call = self.expert_size * max(active_experts, m // TILE_ROWS)
        num_calls = max(1, min(max_calls, WEIGHTS_PER_TIMING // weights_per_call))
        self.routings = [self._random_routing(num_tokens) for _ in range(num_calls)]
        self._expected: tuple[Tensor, Tensor] | None = None

    def _random_routing(self, num_tokens: int) -> SortedTokens | None:
        if self.role.dense:
            return None
        num_experts = self.layer.shape.num_experts
        topk_ids = torch.rand(num_tokens, num_experts, device=self.device).topk(self.layer.top_k).indices
        return moe_permute(topk_ids, num_experts, self.device_info)

    def run(self, config: GemmConfig, call: int = 0) -> Tensor:
        """Run the GEMM on the weights and routing of call number `call`."""
        output, finish = begin_gemm(
            self.role,
            self.x,
            self.projections[call % len(self.projections)],
            self.routings[call],
            config,
            self.device_info,
            self.activation,
            save_for_backward=self.role.transposed,
        )
        finish()
        return output.out

    def is_correct(self, config: GemmConfig) -> bool:
        """Return whether every row is finite and the same in a second run, and three experts' rows equal PyTorch's."""
        if self._expected is None:
            self._expected = self._reference()
        rows, expected = self._expected
        first = self.run(config)
        errors = (first[rows].float() - expected).norm(dim=1) / expected.norm(dim=1)
        second = self.run(config)
        repeats = (first.isfinite() & (first == second)).all()
        correct = bool(repeats & (errors < (TOLERANCE_W8A8 if self.role.w8a8 else TOLERANCE)).all())
        # The next candidate may get this memory, and must not pass on what is left in it.
        first.fill_(torch.nan)
        second.fill_(torch.nan)
        return correct

    def _reference(self) -> tuple[Tensor, Tensor]:
        """Return some rows of the first, middle and last expert that has any, and their results in PyTorch."""
        _, lora, bias = self.projections[0]
        assert lora is not None
        routing = self.routings[0]
        sorted_ids = torch.arange(len(self.x), device=self.device) if routing is None else routing.sorted_ids.long()
        offsets = [0, len(sorted_ids)] if routing is None else routing.expert_offsets.tolist()
        active = [expert for expert, (start, end) in enumerate(pairwise(offsets)) if start < end]
        checked_rows = []
        results = []
        for expert in {active[0], active[len(active) // 2], active[-1]}:
            start, end = offsets[expert : expert + 2]
            rows = torch.arange(start, end, (end - start) // MAX_CHECKED_ROWS | 1, device=self.device)
            x = self.x[sorted_ids[rows] // self.layer.top_k if self.role.gather else rows].float()
            matrix = self._matrix(expert % DISTINCT_MATRICES)
            a = lora.a[expert].float()
            b = lora.b[expert].float()
            if self.role.transposed:
                y = x @ matrix + x @ b.T @ a
            else:
                y = (fake_quantize_activations(x) if self.role.w8a8 else x) @ matrix.T + x @ a.T @ b
                if bias is not None:
                    y += bias[expert]
            checked_rows.append(rows)
            results.append(self.activation(y) if self.activation else y)
        return torch.cat(checked_rows), torch.cat(results)

    def _matrix(self, index: int) -> Tensor:
        if index not in self._dequantized:
            self._dequantized[index] = dequantize(self.matrices, index).float()
        return self._dequantized[index]

    def times_us(self, configs: list[GemmConfig], timer: Timer) -> dict[GemmConfig, float]:
        """Return the microseconds that one call takes with each config."""
        times = timer.times_us({config: partial(self._run_all, config) for config in configs})
        return {config: time / len(self.routings) for config, time in times.items()}

    def _run_all(self, config: GemmConfig) -> None:
        for call in range(len(self.routings)):
            self.run(config, call)
