"""Attention whose heads share one set of keys, and whose values are as narrow as a label."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import linear

TILE_ROWS = 32
# On AMD's CPUs, oneDNN measured twice as fast as MKL with AVX-512, and slower without.
PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def tally(weights: Tensor, values: Tensor) -> Tensor:
    """Sum values by the weights, and by their squares: a second, sharper vote at little cost.

    (..., queries, keys) and (..., keys, width) -> (..., queries, 2, width).
    """
    narrow = values.transpose(-1, -2).contiguous()  # this order measured five times faster for so few columns
    return torch.stack(
        [narrow @ weights.transpose(-1, -2), narrow @ (weights * weights).transpose(-1, -2)], -2
    ).transpose(-1, -3)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, adjust: Callable[..., Tensor], *terms: Tensor
) -> Tensor:
    """Tallies (streams, rows, heads, 2, width) for queries (streams, rows, heads, key width).

    `adjust(products, *terms)` turns dot products (..., rows, heads, keys) into masked logits.
    """
    streams, rows, heads = map(int, queries.shape[:3])

    def read(products: Tensor, values: Tensor, *terms: Tensor) -> Tensor:
        weights = adjust(products, *terms).softmax(-1)
        return tally(weights.flatten(-3, -2), values).unflatten(-3, weights.shape[-3:-1])

    flat = queries.flatten(1, 2)
    if rows < TILE_ROWS or not queries.is_cpu:
        # For one row, keys go first: a CPU then reads them where they lie instead of repacking them.
        products = (keys @ flat.transpose(1, 2)).transpose(1, 2) if rows == 1 else flat @ keys.transpose(1, 2)
        return read(products.unflatten(1, (rows, heads)), values, *terms)
    # The same on a CPU, a tile at a time to stay in its cache.
    tallies = []
    per_stream = (term.expand(streams, rows, -1, -1) for term in terms)
    for own_queries, own_keys, own_values, *own_terms in zip(flat, keys, values, *per_stream, strict=True):
        tiles = _products(own_queries, own_keys, TILE_ROWS * heads)
        for tile, *tile_terms in zip(tiles, *(term.split(TILE_ROWS) for term in own_terms), strict=True):
            tallies.append(read(tile.unflatten(0, (-1, heads)), own_values, *tile_terms))
    return torch.cat(tallies).unflatten(0, (streams, rows))


def _products(queries: Tensor, keys: Tensor, tile: int) -> Iterable[Tensor]:
    if PREFER_ONEDNN:
        return linear(queries.to_mkldnn(), keys).to_dense().split(tile)
    return (linear(part, keys) for part in queries.split(tile))
