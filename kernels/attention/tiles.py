"""The tiles of the attention kernels, chosen from the head's size and the device."""

from typing import NamedTuple

from ..int_math import cdiv
from ..operands import DeviceInfo
from .kv_cache import MAX_CASCADE_GROUP, LayerCacheSpec

MAX_SPLITS = 16  # Each split writes a partial result that the merge has to read again.
MAX_SMALL_BATCH = 64  # Sequences. Larger batches take more programs.
MIN_CASCADE_WINDOW = 512  # A shorter window soon leaves the prefix behind, and is quicker to read than to merge.


class Tile(NamedTuple):
    """A program keeps `outer` vectors, and loops over the other side `inner` at a time.

    The vectors that it keeps are (token, query head) pairs, but keys for the gradients of keys and values.
    """

    outer: int
    inner: int
    num_warps: int
    num_stages: int


class VarlenTiles(NamedTuple):
    """The tiles of the update's kernels. Without `grad_value`, the launch for the keys also takes the values."""

    forward: Tile
    grad_query: Tile
    grad_key: Tile
    grad_value: Tile | None


class PagedTiles(NamedTuple):
    """The launch over each sequence's own keys and that over shared prefixes, and how many ways they split the keys.

    `prefix` is None where cascade attention gains nothing.
    """

    own: Tile
    own_splits: int = 1
    prefix: Tile | None = None
    prefix_splits: int = 0


# For 16-bit heads, by their padded size. An accumulator takes at most 128 registers a thread: two warp groups on 64
# vectors hold half of its columns each, and at 512 the gradients of keys and of values are two launches.
_HOPPER_VARLEN_TILES = {
    64: VarlenTiles(Tile(128, 64, 4, 3), Tile(128, 32, 4, 3), Tile(64, 64, 4, 3), None),
    128: VarlenTiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), None),
    256: VarlenTiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(64, 64, 8, 2), None),
    512: VarlenTiles(Tile(64, 32, 8, 2), Tile(64, 32, 8, 1), Tile(64, 32, 8, 1), Tile(64, 32, 8, 2)),
}
# The forward's tile in the fixed order, which holds a second accumulator. Decode and prefill take the same `inner`.
_INVARIANT_TILES = {
    64: Tile(128, 64, 8, 3),
    128: Tile(128, 64, 8, 3),
    256: Tile(128, 32, 8, 3),
    512: Tile(64, 32, 8, 2),
}


def padded_dim(dim: int) -> int:
    """Return the columns of a tile that holds vectors of `dim`."""
    return max(16, 1 << (dim - 1).bit_length())


def varlen_tiles(
    head_dim: int, itemsize: int, device_info: DeviceInfo, batch_invariant: bool = False
) -> VarlenTiles | None:
    """Return the tiles for keys and values of at most `head_dim`, or None if even the smallest would not fit."""
    width = padded_dim(head_dim)
    if batch_invariant:
        tiles = varlen_tiles(head_dim, itemsize, device_info)
        return tiles and tiles._replace(forward=_INVARIANT_TILES[max(64, width)])
    if device_info.hopper and itemsize == 2 and width <= max(_HOPPER_VARLEN_TILES):
        return _HOPPER_VARLEN_TILES[max(64, width)]
    for tile in (Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 16, 4, 2), Tile(16, 16, 4, 2), Tile(16, 16, 4, 1)):
        # The backward holds two tensors on each side.
        shared_memory = 2 * (tile.outer + tile.num_stages * tile.inner) * width * itemsize
        if shared_memory <= device_info.shared_memory and tile.outer * width * itemsize <= 2**14:
            return VarlenTiles(tile, tile, tile, tile if width > 128 else None)
    return None


def paged_tiles(
    layer: LayerCacheSpec,
    gqa_ratio: int,
    itemsize: int,
    decode_batch: int | None,
    window: int | None,
    device_info: DeviceInfo,
    batch_invariant: bool = False,
) -> PagedTiles:
    """Return the tiles for queries of `itemsize`. `decode_batch` is the number of sequences, and None in prefill."""
    token_bytes = (padded_dim(layer.key_dim) + padded_dim(layer.value_dim)) * itemsize
    is_wide = token_bytes > 1024  # 64 rows of accumulators then need two of Hopper's warp groups.
    block_n = 64
    max_block_m = 16 if is_wide else 64
    while block_n > 16 and (3 * block_n + max_block_m) * token_bytes > device_info.shared_memory:
        block_n //= 2
    # Hopper's instructions for 64 rows keep a tile of keys for each stage. Two programs should share a multiprocessor.
    largest = Tile(max_block_m, block_n, 4, 2 if device_info.hopper and 512 < token_bytes <= 1024 else 3)
    if is_wide and device_info.hopper and itemsize == 2 and token_bytes <= 2048:
        largest = Tile(64, 64, 8, 2)
        query_bytes = token_bytes if layer.is_mla else padded_dim(layer.key_dim) * itemsize
        # The queries, two tiles of keys, and the probabilities that the warp groups exchange.
        while 64 * query_bytes + largest.inner * (2 * token_bytes + 64 * itemsize) > device_info.shared_memory:
            largest = largest._replace(inner=largest.inner // 2)
    if batch_invariant:
        fixed = _INVARIANT_TILES[max(64, padded_dim(max(layer.key_dim, layer.value_dim)))]
        if decode_batch is None:
            return PagedTiles(fixed)
        block_n = fixed.inner
        largest = largest._replace(inner=block_n)
    if decode_batch is None:
        return PagedTiles(largest)

    def tile_for(rows: int) -> Tile:
        if is_wide:
            return largest if rows > 16 else Tile(16, block_n, 4, 3)
        return largest if padded_dim(rows) >= max_block_m else Tile(padded_dim(rows), block_n, 4, 3)

    own = tile_for(gqa_ratio)
    if layer.is_mla and own.num_warps == 8 and gqa_ratio <= 32:  # Half of the larger tile would be padding.
        own = Tile(32, block_n, 4, 3)
    # Each launch aims at a number of programs: a small batch could not fill the GPU unsplit, and a large one would
    # leave its last wave half empty.
    own_programs, prefix_programs = (1024, 64) if decode_batch > MAX_SMALL_BATCH else (256, 128)
    if own.num_warps == 8:  # One program fills a multiprocessor.
        own_programs //= 2
    unsplit = decode_batch * layer.num_kv_heads
    own_splits = min(MAX_SPLITS, cdiv(own_programs, unsplit))
    # A cascade gains little unless a tile holds the heads of several sequences.
    if 4 * gqa_ratio > largest.outer or (window and window < MIN_CASCADE_WINDOW):
        return PagedTiles(own, own_splits)
    prefix = tile_for(MAX_CASCADE_GROUP * gqa_ratio)
    if prefix.outer == 16 and prefix.inner <= 32:  # Several programs this small share a multiprocessor.
        prefix_programs *= 2
    prefix_splits = min(MAX_SPLITS, cdiv(prefix_programs * MAX_CASCADE_GROUP, unsplit))
    return PagedTiles(own, own_splits, prefix, prefix_splits)
