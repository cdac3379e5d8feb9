"""Attention whose heads share one set of keys, and whose values are as narrow as a label."""

import torch
from torch import Tensor


def tally(weights: Tensor, values: Tensor) -> Tensor:
    """Sum values by the weights, and by their squares: a second, sharper vote at little cost.

    (..., queries, keys) and (..., keys, width) -> (..., queries, 2, width).
    """
    narrow = values.transpose(-1, -2).contiguous()  # this order measured five times faster for so few columns
    return torch.stack(
        [narrow @ weights.transpose(-1, -2), narrow @ (weights * weights).transpose(-1, -2)], -2
    ).transpose(-1, -3)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Heads (streams, rows, heads, width) under a bias (streams or 1, rows, heads or 1, keys), tallied."""
    rows, heads = queries.shape[1:3]

    def read(logits: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        weights = (logits.unflatten(-2, (rows, heads)) + bias).softmax(-1)
        return tally(weights.flatten(-3, -2), values).unflatten(-3, (rows, heads))

    flat = queries.flatten(1, 2)
    if rows < 32 or not queries.is_cpu or not torch.backends.mkldnn.is_available():
        return read(flat @ keys.transpose(-1, -2), values, bias)
    # A stream at a time stays in the processor's cache, and oneDNN measured twice as fast as MKL here.
    streams = zip(flat, keys, values, bias.expand(len(flat), -1, -1, -1), strict=True)
    linear = torch.nn.functional.linear
    return torch.stack([read(linear(q.to_mkldnn(), k).to_dense(), v, b) for q, k, v, b in streams])
