"""nanoTabICL: blocks down each column, blocks across each row, then in-context blocks over whole rows."""

import torch
from torch import Tensor, nn

from tfmcache.models.attention import DatapointAttention, TokenAttention, feed_forward
from tfmcache.models.base import TwoPassModel
from tfmcache.models.config import ModelConfig
from tfmcache.models.memory import Memory
from tfmcache.models.state import Layout, table

GROUP_OFFSETS = (0, 1, 3)  # a token embeds these neighbouring columns, cyclically


class QueryScale(nn.Module):
    """Scales each query by a learned function of itself and of the number of its keys (QASSMax)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.by_count = feed_forward(1, 64, width)
        self.by_query = feed_forward(width // heads, 64, width // heads)

    def forward(self, queries: Tensor, counts: Tensor) -> Tensor:
        """queries is (..., heads, rows, head width), and counts broadcasts to (..., rows, 1)."""
        base = self.by_count(counts.clamp_min(1).log() / 4).unflatten(-1, (self.heads, -1)).transpose(-2, -3)
        return queries * (1 + base) * (1 + self.by_query(queries).tanh())


class ScaledAttention(DatapointAttention):
    """Under a mask, each row has a key count of its own."""

    def __init__(self, name: str, width: int, heads: int, recency_bias: bool) -> None:
        super().__init__(name, width, heads, recency_bias)
        self.scale = QueryScale(width, heads)

    def scale_queries(self, queries: Tensor, memory: Memory) -> Tensor:
        return self.scale(queries, memory.seen(self.keys).sum(-1, keepdim=True)[:, None])


class PoolingAttention(TokenAttention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.scale = QueryScale(width, heads)

    def scale_queries(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.scale(queries, torch.full((1, 1), float(keys.shape[-2]), device=keys.device))


class Block(nn.Module):
    def __init__(self, attention: nn.Module, width: int) -> None:
        super().__init__()
        self.attention, self.mlp = attention, feed_forward(width, 2 * width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, source: Memory | Tensor | None = None) -> Tensor:
        if isinstance(source, Tensor):
            source = self.attention_norm(source)
        tokens = tokens + self.attention(self.attention_norm(tokens), source)
        return tokens + self.mlp(self.mlp_norm(tokens))


class InducedBlock(nn.Module):
    """The paper's column block: inducing vectors pool the whole context, so no mask or cache applies."""

    def __init__(self, name: str, width: int, heads: int, inducing: int) -> None:
        super().__init__()
        self.name, self.inducing = name, nn.Parameter(torch.randn(inducing, width) * 0.02)
        self.pool = Block(PoolingAttention(width, heads), width)
        self.spread = Block(TokenAttention(width, heads), width)

    def forward(self, tokens: Tensor, memory: Memory, labelled: bool) -> Tensor:
        columns = tokens.transpose(1, 2)  # (streams, columns, rows, width)
        if labelled:
            memory.state[self.name] = self.pool(self.inducing.expand(*columns.shape[:2], -1, -1), columns)
        return self.spread(columns, memory.state[self.name]).transpose(1, 2)


class NanoTabICL(TwoPassModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size = self.size = config.nanotabicl
        self.max_classes = size.classes
        width, row_width = size.width, size.width * size.summary_tokens

        def masked_block(name: str, width: int) -> Block:
            return Block(ScaledAttention(name, width, size.heads, config.recency_bias), width)

        self.embed_cell = nn.Linear(len(GROUP_OFFSETS), width)
        self.cell_label = nn.Parameter(torch.randn(size.classes, width) * 0.5)
        self.row_label = nn.Parameter(torch.randn(size.classes, row_width))
        self.summary_tokens = nn.Parameter(torch.randn(size.summary_tokens, width) * 0.02)
        self.column_blocks = nn.ModuleList(
            InducedBlock(f"column{index}", width, size.heads, size.inducing)
            if size.inducing
            else masked_block(f"column{index}", width)
            for index in range(size.column_blocks)
        )
        self.row_blocks = nn.ModuleList(
            Block(TokenAttention(width, size.heads, rotary=True), width) for _ in range(size.row_blocks)
        )
        self.row_norm = nn.LayerNorm(width)
        self.context_blocks = nn.ModuleList(
            masked_block(f"context{i}", row_width) for i in range(size.context_blocks)
        )
        self.head = nn.Sequential(
            nn.LayerNorm(row_width), feed_forward(row_width, 2 * row_width, size.classes)
        )

    @property
    def cacheable(self) -> bool:
        return super().cacheable and not self.size.inducing

    def tracks(self, attention: DatapointAttention, columns: int) -> int:
        return columns if attention.keys.startswith("column") else 1

    def layout(self, columns: int, classes: int, rows: int) -> Layout:
        pooled = table(self.size.inducing, (self.size.width,), lead=(columns,))
        induced = {block.name: pooled for block in self.column_blocks if isinstance(block, InducedBlock)}
        return super().layout(columns, classes, rows) | induced

    def classify(self, z: Tensor, labels: Tensor | None, memory: Memory) -> Tensor:
        columns = torch.arange(z.shape[-1], device=z.device)
        tokens = self.embed_cell(
            torch.stack([z[..., (columns + n) % len(columns)] for n in GROUP_OFFSETS], -1)
        )
        if labels is not None:
            tokens = tokens + (labels @ self.cell_label)[:, :, None]
        for block in self.column_blocks:  # (streams, rows, columns, width)
            tokens = (
                block(tokens, memory, labels is not None) if self.size.inducing else block(tokens, memory)
            )

        tokens = torch.cat([self.summary_tokens.expand(*z.shape[:2], -1, -1), tokens], 2)
        for block in self.row_blocks:
            tokens = block(tokens)
        rows = self.row_norm(tokens[:, :, : self.size.summary_tokens]).flatten(2)[:, :, None]

        if labels is not None:
            rows = rows + (labels @ self.row_label)[:, :, None]
        for block in self.context_blocks:  # (streams, rows, 1, row width)
            rows = block(rows, memory)
        return self.head(rows[:, :, 0])
