"""Attention whose heads share one set of keys, and whose values are as narrow as a label."""

from collections.abc import Callable

import torch
from torch import Tensor

TILE_ROWS = 32  # of queries whose products with a ring fit a CPU's cache


def tally(weights: Tensor, values: Tensor, sharp: bool) -> Tensor:
    """Sum values by the weights and, if `sharp`, by their squares: a second vote at little cost.

    (..., queries, keys) and (..., keys, width) -> (..., queries, 1 or 2, width).
    """
    narrow = values.transpose(-1, -2).contiguous()  # this order measured five times faster for so few columns
    kernels = [weights, weights * weights] if sharp else [weights]
    return torch.stack([narrow @ kernel.transpose(-1, -2) for kernel in kernels], -2).transpose(-1, -3)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, sharp: bool, adjust: Callable[..., Tensor], *terms: Tensor
) -> Tensor:
    """Tallies (streams, rows, heads, 1 or 2, width) for queries (streams, rows, heads, key width).

    `adjust(products, *terms)` turns dot products (..., rows, heads, keys) into masked logits.
    """
    streams, rows, heads = map(int, queries.shape[:3])

    def read(products: Tensor, values: Tensor, *terms: Tensor) -> Tensor:
        weights = adjust(products, *terms).softmax(-1)
        return tally(weights.flatten(-3, -2), values, sharp).unflatten(-3, weights.shape[-3:-1])

    flat = queries.flatten(1, 2)
    if rows < TILE_ROWS or not queries.is_cpu:
        # For one row, keys go first: a CPU then reads them where they lie instead of repacking them.
        products = (keys @ flat.transpose(1, 2)).transpose(1, 2) if rows == 1 else flat @ keys.transpose(1, 2)
        return read(products.unflatten(1, (rows, heads)), values, *terms)
    # The same on a CPU, a tile at a time to stay in its cache.
    tallies = []
    per_stream = (term.expand(streams, rows, -1, -1) for term in terms)
    for own_queries, own_keys, own_values, *own_terms in zip(flat, keys, values, *per_stream, strict=True):
        tiles = (part @ own_keys.T for part in own_queries.split(TILE_ROWS * heads))
        for tile, *tile_terms in zip(tiles, *(term.split(TILE_ROWS) for term in own_terms), strict=True):
            tallies.append(read(tile.unflatten(0, (-1, heads)), own_values, *tile_terms))
    return torch.cat(tallies).unflatten(0, (streams, rows))
