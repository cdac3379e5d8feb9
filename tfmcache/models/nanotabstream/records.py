"""Recent averages of per-row scores, at several horizons."""

import torch
from torch import Tensor

from tfmcache.models.memory import Entry, Memory
from tfmcache.models.state import Field

HORIZONS = (12, 64, 256)  # rows


def field(scores: int, capacity: int) -> Field:
    return Field(min(HORIZONS[-1], capacity), (1, scores))


def age_kernels(ages: Tensor) -> Tensor:
    """(streams, rows, keys) -> (streams, rows * horizons, keys)."""
    squares, visible = ages * ages, ages.sign()
    return (
        torch.stack([visible - squares / (horizon + 1) ** 2 for horizon in HORIZONS], 2).relu().flatten(1, 2)
    )


def read_record(name: str, scores: Entry, kernels: Tensor, rows: int, memory: Memory) -> Tensor:
    """(streams, rows, horizons, 1 + scores): how full the record is, then the averages, shrunk to zero."""

    def counted(labels: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(labels[..., :1]), scores(labels).detach()], -1)

    sums = (kernels @ memory.read(name, counted)).unflatten(1, (-1, len(HORIZONS)))
    return (sums / (sums[..., :1] + 8)).expand(-1, rows, -1, -1)  # queries may share one past
