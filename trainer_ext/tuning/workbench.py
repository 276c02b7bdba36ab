"""Random operands for one step of one layer, the check of a tile's result, and its time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..backends.capabilities import capability
from ..backends.device import detect
from ..kernels.codes import decode, encode, round_activations
from ..kernels.operands import Lora, Projection, Weight
from ..kernels.pairs_triton import Pairs, sort_pairs
from ..kernels.project import STEPS, matmul
from ..kernels.tiles import Chip, Tile
from ..loading.quantise import joined
from .candidates import RANK
from .shapes import Layer

TOLERANCE = 0.02
PAST_THE_CACHE = 2**27  # Weights read between two uses of the same one, so that none is found in L2.


class Workbench:
    def __init__(self, layer: Layer, step: str, chip: Chip, device: torch.device, copies: int | None = None) -> None:
        shape, self.layer, self.chip, self.device = layer.shape, layer, chip, device
        self.dtype = torch.float32 if shape.format == "fp32" else torch.bfloat16
        self.rounded, self.step, parts = step.endswith("_a8"), STEPS[step.removesuffix("_a8")], 1
        if self.step.activation:
            self.step = replace(self.step, activation=layer.activation)
        rows, columns = (layer.hidden, shape.width) if shape.experts else (shape.width, shape.depth)
        if step.startswith("up") and layer.activation:
            rows, columns = columns * (1 + layer.activation.gated), rows
            parts = 1 + (layer.activation.kind == "swiglu")
        copies = copies or max(2, min(32, PAST_THE_CACHE // (rows * columns * (shape.experts or 1))))
        samples = [self._random(1, rows, columns) for _ in range(3)]
        stored = [Weight(m) if shape.format in ("bf16", "fp32") else encode(m, shape.format, parts) for m in samples]
        count = shape.experts or 1
        self.projections = [
            Projection(
                joined((stored[expert % 3] for expert in range(count)), count, device),
                Lora(self._random(count, RANK, columns), self._random(count, RANK, rows), 1.0),
            )
            for _ in range(copies)
        ]
        self.depth = rows if self.step.transposed else columns

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype).mul_(shape[-1] ** -0.5)

    def load(self, tokens: int) -> None:
        """Make inputs for this many tokens: several routings, where one would touch few weights."""
        experts, top_k = self.layer.shape.experts, self.layer.top_k
        self.x = self._random(tokens * (1 if self.step.gather else top_k), self.depth).mul_(self.depth**0.5)
        calls = 2 if tokens > 1024 else max(len(self.projections), 8 if tokens <= 8 else 2)
        routes = [
            torch.rand(tokens, experts, device=self.device).topk(top_k).indices for _ in range(calls * bool(experts))
        ]
        self.pairs: list[Pairs | None] = [sort_pairs(ids, experts, self.chip) for ids in routes]
        self.pairs = self.pairs or [None] * calls
        self.expected: tuple[Tensor, Tensor] | None = None

    def run(self, tile: Tile, call: int = 0) -> Tensor:
        projection = self.projections[call % len(self.projections)]
        options = {"keep": self.step.transposed, "fp8_activations": self.rounded}
        return matmul(self.x, projection, self.pairs[call], self.step, tile, self.chip, **options).out

    def is_right(self, tile: Tile) -> bool:
        """Every row is written, finite and the same in a second run, and three experts' rows equal PyTorch's."""
        rows, wanted = self.expected = self.expected or self._reference()
        out = self.run(tile)
        errors = (out[rows].float() - wanted).norm(dim=1) / wanted.norm(dim=1)
        again = self.run(tile)
        right = bool((out.isfinite() & (out == again)).all() & (errors < TOLERANCE * (1 + self.rounded)).all())
        # The next candidate may get this memory, and must not pass on what is left in it.
        out.fill_(torch.nan)
        again.fill_(torch.nan)
        return right

    def _reference(self) -> tuple[Tensor, Tensor]:
        (weight, lora, _), pairs = self.projections[0], self.pairs[0]
        assert lora is not None
        order = torch.arange(len(self.x), device=self.device) if pairs is None else pairs.order.long()
        offsets = [0, len(order)] if pairs is None else pairs.offsets.tolist()
        busy, places, results = [e for e in range(len(offsets) - 1) if offsets[e] < offsets[e + 1]], [], []
        for expert in {busy[0], busy[len(busy) // 2], busy[-1]}:
            rows = torch.arange(offsets[expert], offsets[expert + 1], device=self.device)[:: 1 + len(order) // 4096]
            x = self.x[order[rows] // self.layer.top_k if self.step.gather else rows].float()
            matrix, delta = decode(weight, expert).float(), lora.b[expert].float().T @ lora.a[expert].float()
            if self.step.transposed:
                y = x @ (matrix + delta)
            else:
                y = (round_activations(x) if self.rounded else x) @ matrix.T + x @ delta.T
            results.append(self.step.activation(y) if self.step.activation else y)
            places.append(rows)
        return torch.cat(places), torch.cat(results)

    def microseconds(self, tile: Tile) -> float:
        def calls() -> None:
            for call in range(len(self.pairs)):
                self.run(tile, call)

        return 1e3 * _median_ms(_replayable(calls, self.device), self.device) / len(self.pairs)


def _replayable(calls: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """From a graph where there are graphs: a decode kernel is shorter than its launch from Python."""
    if not capability(detect(device)).graphs:
        return calls
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph.replay


def _median_ms(call: Callable[[], None], device: torch.device, repeats: int = 7) -> float:
    event = partial(torch.get_device_module(device).Event, enable_timing=True)
    marks = [event() for _ in range(repeats + 1)]
    for mark in marks:
        call()
        mark.record()
    marks[-1].synchronize()
    return sorted(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats))[repeats // 2]
