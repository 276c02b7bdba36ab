"""Store prompts in their pages, many to a forward and in pieces of bounded size."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from ..kernels.pages import PagedRows, Pool
from ..layers.experts import peers_of
from ..layers.routing import FREE, Routing, routed, stacked
from .attention import Layout, forward
from .decoder import page_table
from .sampling import Row
from .scheduler import Prompt

CHUNK_TOKENS = 8192

Piece = tuple[Prompt, int, int]


def _chunks(prompts: list[Prompt]) -> Iterator[list[Piece]]:
    chunk: list[Piece] = []
    room = CHUNK_TOKENS
    for prompt in prompts:
        start = prompt.stored
        while start < len(prompt.tokens):
            end = min(len(prompt.tokens), start + room)
            chunk.append((prompt, start, end))
            room, start = room - (end - start), end
            if not room:
                yield chunk
                chunk, room = [], CHUNK_TOKENS
    if chunk:
        yield chunk


def prefill(model: Any, layout: Layout, pool: Pool, prompts: list[Prompt]) -> None:
    """Also leaves each prompt's routes in it, on the host."""
    device = pool.address.device
    as_int32 = partial(torch.tensor, dtype=torch.int32, device=device)
    chunks = list(_chunks(prompts))
    # A peer with more to store needs our experts meanwhile. This token goes where padding does.
    filler = [(Prompt((0,), [0], Row((0,), 0, 1), 1), 0, 1)]
    for chunk in chunks + [filler] * (peers_of(model).largest(len(chunks)) - len(chunks)):
        sizes, pages = [end - start for _, start, end in chunk], [prompt.pages for prompt, _, _ in chunk]
        # A width that is a multiple of 16 keeps to the kernel that is already compiled.
        table = page_table(pages, len(chunk), -(-max(map(len, pages)) // 16) * 16).to(device)
        lengths = as_int32([end for _, _, end in chunk])
        shared = as_int32([prompt.shared for prompt, _, _ in chunk])
        # A `most_new` of 1 would select the kernel for decoding.
        rows = PagedRows(table, shared, lengths, as_int32([0, *accumulate(sizes)]), max(2, *sizes))
        tokens = torch.tensor([token for prompt, start, end in chunk for token in prompt.tokens[start:end]])
        positions = torch.cat([torch.arange(start, end) for _, start, end in chunk])
        forced = None
        if layout.route_shape and any(prompt.first_row.routes for prompt, _, _ in chunk):
            forced = torch.full((len(tokens), *layout.route_shape), FREE, dtype=torch.int16)
            for target, (prompt, start, end) in zip(forced.split(sizes), chunk, strict=True):
                if prompt.first_row.routes:
                    known = torch.cat(prompt.first_row.routes)[start:end]
                    target[: len(known)] = known
            forced = forced.to(device)
        with routed(Routing(forced)) as routing:
            forward(model, tokens.to(device), positions.to(device), partial(layout.attend, pool, rows), logits=False)
        if layout.route_shape:
            routes = stacked(routing.chosen).to(torch.int16).cpu()
            for (prompt, _, _), piece in zip(chunk, routes.split(sizes), strict=True):
                prompt.routes.append(piece)
