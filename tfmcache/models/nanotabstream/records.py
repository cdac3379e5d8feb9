"""Recent averages of per-row scores, at several horizons."""

import torch
from torch import Tensor

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream.layers import Axis, column, names, repeated
from tfmcache.models.products import product
from tfmcache.models.state import Field

PRIOR_ROWS = 8  # of zero scores, which keep a young record near zero
HALF_GAP = 200  # rows


def axis(config: NanoTabStreamConfig, scores: Axis) -> Axis:
    return repeated(len(config.horizons), {"fullness": 1, "scores": scores})


def field(config: NanoTabStreamConfig, scores: Axis, rows: int, as_predicted: bool = False) -> Field:
    parts = {"one": 1, "scores": len(names(scores))}
    return Field(min(max(config.horizons), rows), parts, as_predicted=as_predicted)


def age_kernels(memory: Memory, ring: str, horizons: list[int]) -> Tensor:
    """(streams, rows, horizons, keys): a parabola that ends past each horizon."""
    ages = memory.ages(ring)[:, :, None]
    ends = column(ages.device, *((horizon + 1) ** 2 for horizon in horizons))
    return (memory.seen(ring)[:, :, None] - ages * ages / ends).relu()


def timeliness(gap: Tensor) -> Tensor:
    """The weight of answers that were given a gap before their labels came.

    They show what a stale last label costs, but tell of a drift one more gap later than a second pass does.
    """
    return HALF_GAP / (HALF_GAP + gap)


def read_record(
    name: str, scores: Entry, kernels: Tensor, rows: int, memory: Memory, timely: Tensor | None = None
) -> Tensor:
    """(streams, rows, horizons, 1 + scores): how full the record is, then the averages, shrunk to zero.

    A late row scores its second pass, and with the weight `timely` the answer that it was given.
    """

    def counted(labels: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(labels[..., :1]), scores(labels).detach()], -1)

    sums = product(kernels.flatten(1, 2), memory.read(name, counted)).unflatten(1, kernels.shape[1:3])
    if timely is not None:
        given = product(kernels.flatten(1, 2), memory.read(f"given_{name}", counted)).view_as(sums)
        sums = sums + (given - sums) * timely[..., None]
    return (sums / (sums[..., :1] + PRIOR_ROWS)).expand(-1, rows, -1, -1)  # queries may share one past
