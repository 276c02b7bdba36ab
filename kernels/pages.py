"""Keys and values in pages, and attention over them in plain PyTorch: the twin of `pages_triton.py`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .quant.quant_ref import E4M3, E4M3_MAX

PAGE = 16
BUNDLE = 8


@dataclass(frozen=True)
class LayerPages:
    """One layer's part of every page, from byte `offset`.

    It holds keys [PAGE, heads, key_width], then values, then for an FP8 cache their fp32 scales [2, PAGE, heads].
    In `latent` attention a value is part of its key too, and a query is as wide as both.
    """

    offset: int
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    latent: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        vectors = PAGE * self.heads
        size = self.dtype.itemsize
        return vectors * self.key_width * size, vectors * self.value_width * size, 8 * vectors * (self.dtype == E4M3)


@dataclass
class Pool:
    """The pages, as [pages, page_bytes] bytes. Kernels go through `address`, so a graph outlives the memory."""

    page_bytes: int
    address: Tensor
    memory: Tensor | None = None

    def allocate(self, pages: int) -> Tensor:
        self.memory = torch.empty(pages, self.page_bytes, dtype=torch.uint8, device=self.address.device)
        self.address.fill_(self.memory.data_ptr())
        return self.memory


@dataclass(frozen=True)
class PagedRows:
    """The rows of one forward, all int32. Row i brings the flat tokens `starts[i]` to `starts[i + 1]`.

    With them it has `lengths[i]` tokens. The first `shared[i]` lie in pages that other rows read too, so
    its own tokens start a fresh page. `table[i]` lists all its pages in order.

    In decode, `bundles` [*, 2] may list runs of up to BUNDLE rows, by first row and count, whose shared tokens are the
    same and are read once. `bundled[i]` is then `shared[i]` for a row in a run, and 0 for any other.
    """

    table: Tensor
    shared: Tensor
    lengths: Tensor
    starts: Tensor
    most_new: int
    bundles: Tensor | None = None
    bundled: Tensor | None = None


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, pool: Pool, layer: LayerPages, rows: PagedRows,
    scale: float, window: int | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Store the new keys and values, and attend causally. Inputs and result are [tokens, heads, width]."""
    assert pool.memory is not None
    keys, values, scales = pool.memory[:, layer.offset : layer.offset + sum(layer.sizes)].split(layer.sizes, 1)
    stores = [part.unflatten(1, (PAGE, layer.heads, -1)) for part in (keys, values)]
    if layer.dtype == E4M3:
        scales = scales.view(torch.float32).unflatten(1, (2, PAGE, layer.heads, 1))

    def attend(chosen: slice, tokens: slice) -> Tensor:
        lengths, shared = rows.lengths[chosen, None].long(), rows.shared[chosen, None]
        new, gap = (tokens.stop - tokens.start) // len(lengths), -shared % PAGE
        own = lengths - new + torch.arange(new, device=query.device)
        own = torch.where(own < shared, own, own + gap)
        pages = rows.table[chosen, : int(own.max()) // PAGE + 1].long()
        write, slots = (pages.gather(1, own // PAGE), own % PAGE), torch.arange(pages.shape[1] * PAGE).to(own)
        empty = (slots > own[:, -1:]) | ((slots >= shared) & (slots < shared + gap))
        unused = empty.nonzero(as_tuple=True)

        def read(store: Tensor) -> Tensor:
            """Whole pages are quick to copy. Their empty slots may hold any bytes."""
            held = store.index_select(0, pages.flatten()).reshape(*empty.shape, *store.shape[2:])
            held[unused] = 0
            return held.transpose(1, 2)

        seen = []
        for side, (store, fresh) in enumerate(zip(stores, (key, value), strict=True)):
            fresh = fresh[tokens].unflatten(0, own.shape)
            if layer.dtype == E4M3:
                size = fresh.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / E4M3_MAX
                scales[:, side][write], fresh = size, fresh / size
            store[write] = fresh.to(layer.dtype).contiguous().view(torch.uint8)
            vectors = read(store).view(layer.dtype).float()
            seen.append(vectors * read(scales[:, side]) if layer.dtype == E4M3 else vectors)
        if layer.latent:
            seen[0] = torch.cat(seen, -1)
        distance = (own - gap * (own >= shared))[:, :, None] - (slots - gap * (slots >= shared))[:, None]
        hidden = empty[:, None] | (distance < 0) | (distance >= (window or len(slots)))
        # The heads that share keys count as more queries of one head.
        queries = query[tokens].unflatten(0, own.shape).transpose(1, 2).unflatten(1, (layer.heads, -1)).flatten(2, 3)
        bias = torch.where(hidden[:, None], -torch.inf, 0.0).float().repeat(1, 1, queries.shape[2] // new, 1)
        if sinks is not None:  # A sink is a key and a value of zeros, with a score of its own.
            seen = [pad(vectors, (0, 0, 0, 1)) for vectors in seen]
            scores = sinks.float().repeat_interleave(new).view(layer.heads, -1, 1)
            bias = pad(bias, (0, 1)) + pad(scores, (len(slots), 0))
        mixed = scaled_dot_product_attention(queries.float(), seen[0], seen[1], bias, scale=scale)
        return mixed.unflatten(2, (-1, new)).flatten(1, 2).transpose(1, 2).flatten(0, 1).to(query.dtype)

    if rows.most_new == 1:
        return attend(slice(None), slice(0, len(query)))
    starts = rows.starts.tolist()
    return torch.cat([attend(slice(i, i + 1), slice(starts[i], starts[i + 1])) for i in range(len(starts) - 1)])
