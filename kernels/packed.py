"""Causal attention, with gradients, for rows that lie end to end and share prefixes."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


@dataclass(frozen=True)
class Segments:
    """Segment i has `queries[i]` consecutive tokens, and reads `keys[i]` entries of `sources`, which end in its own."""

    queries: list[int]
    keys: list[int]
    sources: Tensor
    query_starts: Tensor
    key_starts: Tensor

    @classmethod
    def of(cls, lengths: list[int], prefixes: list[int | None], device: torch.device) -> "Segments":
        """`prefixes[i]` is the segment that comes before segment i, if any."""
        spans = [torch.arange(start, end) for start, end in pairwise([0, *accumulate(lengths)])]
        seen = [own if at is None else torch.cat([spans[at], own]) for own, at in zip(spans, prefixes, strict=True)]
        keys = [len(each) for each in seen]
        starts = [torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device) for sizes in (lengths, keys)]
        return cls(lengths, keys, torch.cat(seen).to(device), *starts)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None, dropout: float
) -> Tensor:
    """torch's FlashAttention for uneven rows, whose mask aligns a segment's last query with its last key."""
    width, value_width = query.shape[2], value.shape[2]
    key, value = (t.index_select(0, segments.sources) for t in (key, pad(value, (0, width - value_width))))
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    out, *_ = torch.ops.aten._flash_attention_forward(
        query.contiguous(), key, value, segments.query_starts, segments.key_starts, max(segments.queries),
        max(segments.keys), dropout, True, False, scale=scale, **sides,
    )  # fmt: skip
    return out[..., :value_width]


def looped_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None, dropout: float
) -> Tensor:
    """The twin: one segment at a time."""
    dtype = torch.promote_types(query.dtype, torch.float32) if query.is_cpu else query.dtype
    keys, values = (t.to(dtype).index_select(0, segments.sources).split(segments.keys) for t in (key, value))
    results = []
    for q, k, v in zip(query.to(dtype).split(segments.queries), keys, values, strict=True):
        positions = torch.arange(len(k), device=q.device)
        distance = positions[len(k) - len(q) :, None] - positions
        visible = (distance >= 0) & (distance < (window or len(k)))
        heads_first = (t.transpose(0, 1)[None] for t in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            mixed = scaled_dot_product_attention(*heads_first, visible, dropout, scale=scale, enable_gqa=True)  # type: ignore[call-arg, misc]
        results.append(mixed[0].transpose(0, 1))
    return torch.cat(results).to(query.dtype)
