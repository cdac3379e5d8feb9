"""Stage 1: what is known of a row without any parameter, from itself and the rows just before it."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfmcache.models.memory import Memory, join
from tfmcache.models.nanotabstream.layers import BINS
from tfmcache.models.nanotabstream.tally import tally
from tfmcache.models.state import Field, Layout

LAG_ROWS = 32
PROBE_ROWS = 512
TRAITS = 4


class Rows(NamedTuple):
    """Tensors are (streams, rows, columns) unless a comment says otherwise. A missing cell is all zeros."""

    present: Tensor
    linear: Tensor  # the z-score with softened tails
    level: Tensor  # between z-score and rank: the coordinate that distances use
    bins: Tensor  # (streams, rows, columns, BINS): soft membership of rank bins
    step: Tensor  # the change since the previous row
    deviation: Tensor  # from the recent mean
    last_labels: Tensor  # (streams, rows, 3, classes): the last, the one before, and the recent mean
    neighbours: Tensor  # (streams, rows, 2, classes): a soft and a sharp vote of the nearest rows
    isolation: Tensor  # (streams, rows, 1): log distance to those rows

    def traits(self, labels: Tensor) -> Tensor:
        """How typical a row was of its class when it arrived, (streams, rows, TRAITS)."""
        agreement = (self.neighbours * labels[:, :, None]).sum(-1) - 0.5
        return join(self.isolation, self.isolation.square() / 4, agreement)


def layout(columns: int, classes: int, capacity: int) -> Layout:
    return {
        "lags": Field(min(LAG_ROWS, capacity), (columns, columns, columns, classes)),
        "probe_keys": Field(min(PROBE_ROWS, capacity), (1, columns)),
        "probe_values": Field(min(PROBE_ROWS, capacity), (classes,)),
    }


def describe(cells: Tensor, memory: Memory) -> Rows:
    z, rank, present = cells.unbind(2)
    linear = 5 * (z / 5).tanh()
    level = 0.5 * linear + 1.7 * rank
    position = (rank * BINS + (BINS - 1) / 2).clamp(0, BINS - 1)[..., None]
    bins = (present[..., None] - (position - torch.arange(BINS, device=z.device).float()).abs()).relu()
    return Rows(present, linear, level, bins, *_look_back(linear, present, memory), *_probe(level, memory))


def _look_back(value: Tensor, present: Tensor, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
    columns = value.shape[-1]
    past = memory.read("lags", lambda labels: join(torch.cat([value, value * value, present], -1), labels))
    ages = memory.ages("lags")
    kernels = torch.stack([ages == 1, ages == 2, ages > 0], 2).float()  # (streams, rows, 3, keys)
    sums = (kernels.flatten(1, 2) @ past).unflatten(1, (-1, 3))
    total, squares, count, labels = sums.split([columns, columns, columns, past.shape[-1] - 3 * columns], -1)

    count_recent = count[:, :, 2].clamp_min(1)
    mean = total[:, :, 2] / count_recent
    unit = present / ((squares[:, :, 2] / count_recent - mean * mean).relu() + 0.01).sqrt()
    step = 2 * ((value - total[:, :, 0]) * count[:, :, 0] * unit / 2).tanh()
    deviation = 2 * ((value - mean) * unit / 2).tanh()
    shares = labels / labels.sum(-1, keepdim=True).clamp_min(1)
    return step, deviation, shares.expand(-1, value.shape[1], -1, -1)  # queries may share one past


def _probe(level: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    """Attention by a power of the plain distance, which needs no bandwidth."""
    norm = (level * level).sum(-1, keepdim=True)
    keys = memory.read("probe_keys", lambda _: torch.cat([norm, level], -1))
    values = memory.read("probe_values", lambda labels: labels)
    # The small floor on a distance is far above its rounding error.
    queries = torch.cat([torch.ones_like(norm), -2 * level], -1)
    log_distance = (queries @ keys.transpose(-1, -2) + (norm * 1.01 + 0.05)).log()
    weights = torch.add(memory.bias("probe_keys"), log_distance, alpha=-3).softmax(-1)
    soft, sharp = tally(weights, values).unbind(2)
    shares = torch.stack([soft, sharp / (sharp.sum(-1, keepdim=True) + 1e-9)], 2)
    return shares, (weights * log_distance).sum(-1, keepdim=True) - 1
