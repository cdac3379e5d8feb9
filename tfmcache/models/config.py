"""What defines a model: stored in its checkpoint, and the top-level keys of a training config."""

from dataclasses import dataclass, field
from typing import Literal

from tfmcache.models.masks import MASKS


@dataclass
class NanoTabPFNSize:
    layers: int = 3
    width: int = 96
    heads: int = 4
    hidden: int = 192
    classes: int = 10


@dataclass
class NanoTabICLSize:
    width: int = 96
    heads: int = 4
    column_blocks: int = 2
    row_blocks: int = 2
    context_blocks: int = 6
    summary_tokens: int = 4
    classes: int = 10
    inducing: int = 0  # above 0: the paper's pooled column stage, which cannot be cached


@dataclass
class NanoTabStreamSize:
    cell_width: int = 32
    row_width: int = 96
    long_heads: int = 5
    recent_heads: int = 4
    solver_steps: int = 5


@dataclass
class ModelConfig:
    model: Literal["nanotabstream", "nanotabpfn", "nanotabicl"] = "nanotabstream"
    mask: Literal[tuple(MASKS)] = "sliding"  # type: ignore[valid-type]
    window: int = 2048  # rows a sliding model reads; for the other masks, the default budget
    recency_bias: bool = False  # a learned slope per head in the paper's families
    nanotabstream: NanoTabStreamSize = field(default_factory=NanoTabStreamSize)
    nanotabpfn: NanoTabPFNSize = field(default_factory=NanoTabPFNSize)
    nanotabicl: NanoTabICLSize = field(default_factory=NanoTabICLSize)
