"""Recent averages of per-row scores, at several horizons."""

import torch
from torch import Tensor

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream.layers import Axis, column, names, repeated
from tfmcache.models.state import Field

PRIOR_ROWS = 8  # of zero scores, which keep a young record near zero


def axis(config: NanoTabStreamConfig, scores: Axis) -> Axis:
    return repeated(len(config.horizons), {"fullness": 1, "scores": scores})


def field(config: NanoTabStreamConfig, scores: Axis, rows: int) -> Field:
    parts = {"one": 1, "scores": len(names(scores))}
    return Field(min(max(config.horizons), rows), parts, as_predicted=config.late_records)


def age_kernels(ages: Tensor, horizons: list[int]) -> Tensor:
    """(streams, rows, keys) -> (streams, rows, horizons, keys): a parabola that ends past each horizon."""
    ages, ends = ages[:, :, None], column(ages.device, *((horizon + 1) ** 2 for horizon in horizons))
    return (ages.sign() - ages * ages / ends).relu()


def read_record(name: str, scores: Entry, kernels: Tensor, rows: int, memory: Memory) -> Tensor:
    """(streams, rows, horizons, 1 + scores): how full the record is, then the averages, shrunk to zero."""

    def counted(labels: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(labels[..., :1]), scores(labels).detach()], -1)

    sums = (kernels.flatten(1, 2) @ memory.read(name, counted)).unflatten(1, kernels.shape[1:3])
    return (sums / (sums[..., :1] + PRIOR_ROWS)).expand(-1, rows, -1, -1)  # queries may share one past
