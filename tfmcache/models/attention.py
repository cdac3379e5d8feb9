"""Attention along the datapoint axis. Every family reads earlier rows through a Memory and its mask."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from tfmcache.models.memory import Memory
from tfmcache.models.state import Field, Layout

FEW_TOKENS = 32  # a GPU's fused kernels pad so few to a whole tile, which plain products outrun


class DatapointAttention(nn.Module):
    """Multi-head attention down each track (a column, or whole rows) over the rows that the mask shows."""

    def __init__(self, name: str, width: int, heads: int, recency_bias: bool) -> None:
        super().__init__()
        self.keys, self.values = f"{name}_keys", f"{name}_values"
        self.heads, self.head_width = heads, width // heads
        self.project = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.log_slopes = (
            nn.Parameter(torch.linspace(-8, -1.5, heads)[:, None, None]) if recency_bias else None
        )
        # Each row starts out averaging the rows that resemble it. From torch's default weights, a small
        # model spends its first hundreds of steps on the class shares alone.
        with torch.no_grad():
            query, key, value = self.project.weight.chunk(3)
            key.copy_(nn.init.orthogonal_(query))
            self.output.weight.copy_(nn.init.orthogonal_(value).T)

    def layout(self, tracks: int, rows: int) -> Layout:
        field = Field(rows, (self.head_width,), lead=(tracks, self.heads))
        return {self.keys: field, self.values: field}

    def scale_queries(self, queries: Tensor, memory: Memory) -> Tensor:
        return queries

    def forward(self, tokens: Tensor, memory: Memory) -> Tensor:
        """tokens is (streams, rows, tracks, width)."""
        queries, own_keys, own_values = rearrange(
            self.project(tokens), "s r t (three h d) -> three s t h r d", three=3, h=self.heads
        ).unbind(0)
        keys = memory.read(self.keys, lambda _: own_keys)
        values = memory.read(self.values, lambda _: own_values)
        queries = self.scale_queries(queries, memory)
        bias = memory.bias(self.keys)[:, None]
        if self.log_slopes is not None:
            bias = bias - self.log_slopes.exp() * memory.ages(self.keys)[:, None]
        if len(bias) > 1:
            bias = bias.repeat_interleave(tokens.shape[2], 0)
        # Four axes, since the fused kernels take no more.
        queries, keys, values = (part.flatten(0, 1) for part in (queries, keys, values))
        if int(tokens.shape[1]) == 1 and keys.is_cpu:  # traced, the fused form would copy and scale every key
            mixed = (queries * self.head_width**-0.5 @ keys.transpose(-1, -2) + bias).softmax(-1) @ values
        else:
            mixed = scaled_dot_product_attention(queries, keys, values, bias)
        return self.output(rearrange(mixed, "(s t) h r d -> s r t (h d)", s=tokens.shape[0]))


class TokenAttention(nn.Module):
    """Unmasked attention from tokens (..., queries, width) to others (..., keys, width), as within a row."""

    def __init__(self, width: int, heads: int, rotary: bool = False) -> None:
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        with torch.no_grad():  # at full gain, so that labels and cells mix from the first step
            nn.init.orthogonal_(self.key_value.weight[width:])
            nn.init.orthogonal_(self.output.weight)

    def scale_queries(self, queries: Tensor, keys: Tensor) -> Tensor:
        return queries

    def forward(self, tokens: Tensor, others: Tensor | None = None) -> Tensor:
        parts = self.query(tokens), *self.key_value(tokens if others is None else others).chunk(2, -1)
        queries, keys, values = (
            rearrange(part, "s r n (h d) -> (s r) h n d", h=self.heads) for part in parts
        )
        if self.rotary:
            queries, keys = _rotate(queries), _rotate(keys)
        queries = self.scale_queries(queries, keys)
        if keys.is_cuda and keys.shape[-2] <= FEW_TOKENS:
            mixed = (queries @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1) @ values
        else:
            mixed = scaled_dot_product_attention(queries, keys, values)
        return self.output(rearrange(mixed, "(s r) h n d -> s r n (h d)", s=tokens.shape[0]))


def _rotate(x: Tensor) -> Tensor:
    count, pairs = int(x.shape[-2]), int(x.shape[-1]) // 2
    frequencies = 1e5 ** (-torch.arange(pairs, device=x.device).float() / pairs)
    angles = torch.arange(count, device=x.device).float()[:, None] * frequencies
    cos, sin, first, second = angles.cos().to(x.dtype), angles.sin().to(x.dtype), *x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def feed_forward(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))
