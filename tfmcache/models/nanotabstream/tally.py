"""Attention whose heads share one set of keys, and whose values are as narrow as a label."""

from collections.abc import Callable

import torch
from torch import Tensor

from tfmcache.models.products import product

TILE_ROWS = 32  # of queries whose products with a ring fit a CPU's cache


def tally(weights: Tensor, values: Tensor, sharp: bool) -> list[Tensor]:
    """Sum values by the weights and, if `sharp`, by their squares: a second vote at little cost.

    (..., queries, keys) and (..., keys, width) -> each (..., queries, width).
    """
    narrow = values.transpose(-1, -2).contiguous()  # this order measured five times faster for so few columns
    sums = [narrow @ kernel.transpose(-1, -2) for kernel in _kernels(weights, sharp)]
    return [part.transpose(-1, -2) for part in sums]


def _kernels(weights: Tensor, sharp: bool) -> list[Tensor]:
    return [weights, weights * weights] if sharp else [weights]


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, sharp: bool, adjust: Callable[..., Tensor], *terms: Tensor
) -> Tensor:
    """Tallies (streams, rows, votes, width) for queries (streams, rows, heads, key width).

    The votes are those of `tally` in turn, each for all heads.
    `adjust(products, *terms)` turns dot products (..., rows, heads, keys) into masked logits.
    """
    streams, rows, heads = map(int, queries.shape[:3])

    def read(products: Tensor, values: Tensor, *terms: Tensor) -> Tensor:
        weights = adjust(products, *terms).softmax(-1)
        sums = tally(weights.flatten(-3, -2), values, sharp)
        return torch.cat([part.unflatten(-2, weights.shape[-3:-1]) for part in sums], -2)

    if rows == 1:  # keys go first: a CPU then reads them where they lie instead of repacking them
        weights = adjust((keys[:, None] @ queries.transpose(2, 3)).transpose(2, 3), *terms).softmax(-1)
        return torch.cat(_kernels(weights, sharp), 2) @ values[:, None]
    if rows < TILE_ROWS or not queries.is_cpu:
        return read((queries.flatten(1, 2) @ keys.mT).unflatten(1, (rows, heads)), values, *terms)
    # The same on a CPU, a tile at a time to stay in its cache.
    tallies = []
    per_stream = (term.expand(streams, rows, -1, -1) for term in terms)
    for own_queries, own_keys, own_values, *own_terms in zip(queries, keys, values, *per_stream, strict=True):
        for tile, *tile_terms in zip(*(x.split(TILE_ROWS) for x in (own_queries, *own_terms)), strict=True):
            products = product(tile.flatten(0, 1)[None], own_keys.T[None])[0]
            tallies.append(read(products.unflatten(0, tile.shape[:2]), own_values, *tile_terms))
    return torch.cat(tallies).unflatten(0, (streams, rows))
