"""Drift kinds: each gives the weight (streams, rows, CONCEPTS) of every concept at every row.

To add a kind, write such a function and list it in DRIFTS.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, rand, randn
from torch.nn.functional import one_hot

from priors.draws import log_uniform

CONCEPTS = 3


def _progress(streams: int, rows: int) -> Tensor:
    """Concepts passed so far (streams, rows): at least one change, and never back to an old concept."""
    first = rand(streams, 1) * 0.9 + 0.05
    spacing = log_uniform(0.15, 3, streams, 1)
    time = torch.arange(rows) / rows
    return (1 + (time - first) / spacing).clamp(0, CONCEPTS - 1)


def stationary(streams: int, rows: int) -> Tensor:
    return one_hot(torch.zeros(streams, rows, dtype=torch.long), CONCEPTS).float()


def abrupt(streams: int, rows: int) -> Tensor:
    return one_hot(_progress(streams, rows).long(), CONCEPTS).float()


def gradual(streams: int, rows: int) -> Tensor:
    """Around a change, each row comes from either the old or the new concept."""
    jitter = randn(streams, rows) * log_uniform(0.02, 0.4, streams, 1) * rows
    source_row = (torch.arange(rows) + jitter).long().clamp(0, rows - 1)
    return one_hot(_progress(streams, rows).long().gather(1, source_row), CONCEPTS).float()


def incremental(streams: int, rows: int) -> Tensor:
    """Each concept morphs into the next."""
    position = torch.arange(rows) / rows * log_uniform(0.2, CONCEPTS - 1, streams, 1)
    return (1 - (position[..., None] - torch.arange(CONCEPTS)).abs()).clamp_min(0)


def recurring(streams: int, rows: int) -> Tensor:
    visit = (torch.arange(rows) / rows / log_uniform(0.08, 0.45, streams, 1) + rand(streams, 1)).long()
    return one_hot(visit % torch.randint(2, CONCEPTS + 1, (streams, 1)), CONCEPTS).float()


class Drift(NamedTuple):
    schedule: Callable[[int, int], Tensor]
    share: float  # of training streams
    moves: bool = False  # whether clusters also wander continuously


DRIFTS = {
    "stationary": Drift(stationary, 0.38),
    "abrupt": Drift(abrupt, 0.28),
    "gradual": Drift(gradual, 0.09),
    "incremental": Drift(incremental, 0.18, moves=True),
    "recurring": Drift(recurring, 0.07),
}
