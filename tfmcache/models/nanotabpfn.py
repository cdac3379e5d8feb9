"""nanoTabPFN: one token per cell plus one for the label, attending across the row, then down each column."""

import torch
from torch import Tensor, nn

from tfmcache.models.attention import DatapointAttention, TokenAttention, feed_forward
from tfmcache.models.base import TwoPassModel
from tfmcache.models.config import ModelConfig
from tfmcache.models.memory import Memory


class Layer(nn.Module):
    def __init__(self, name: str, config: ModelConfig) -> None:
        super().__init__()
        size = config.nanotabpfn
        self.across = TokenAttention(size.width, size.heads)
        self.down = DatapointAttention(name, size.width, size.heads, config.recency_bias)
        self.mlp = feed_forward(size.width, size.hidden, size.width)
        self.norms = nn.ModuleList(nn.LayerNorm(size.width) for _ in range(3))

    def forward(self, tokens: Tensor, memory: Memory) -> Tensor:
        tokens = self.norms[0](tokens + self.across(tokens))
        tokens = self.norms[1](tokens + self.down(tokens, memory))
        return self.norms[2](tokens + self.mlp(tokens))


class NanoTabPFN(TwoPassModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size = config.nanotabpfn
        self.max_classes = size.classes
        self.embed_cell = nn.Linear(1, size.width)
        self.embed_label = nn.Parameter(torch.randn(size.classes, size.width))
        # Upstream gives queries the context's mean label, which would tie them to one context.
        self.unknown_label = nn.Parameter(torch.randn(size.width))
        self.layers = nn.ModuleList(Layer(f"layer{index}", config) for index in range(size.layers))
        self.head = feed_forward(size.width, size.hidden, size.classes)

    def tracks(self, attention: DatapointAttention, columns: int) -> int:
        return columns + 1

    def classify(self, z: Tensor, labels: Tensor | None, memory: Memory) -> Tensor:
        label = self.unknown_label.expand(*z.shape[:2], -1) if labels is None else labels @ self.embed_label
        # The label comes first, so that it keeps its track when columns are added.
        tokens = torch.cat([label[:, :, None], self.embed_cell(z[..., None])], 2)
        for layer in self.layers:  # (streams, rows, tracks, width)
            tokens = layer(tokens, memory)
        return self.head(tokens[:, :, 0])
