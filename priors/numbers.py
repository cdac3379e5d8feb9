"""Makes a score into a numeric target as real ones are: seasonal, trending, noisy, skewed or a count.

Tensors are (streams, rows, 1) unless a comment says otherwise.
"""

import math

import torch
from torch import Tensor, rand, randn

from priors.draws import blend, coin, log_uniform, smooth_noise, standardise, take_rows
from priors.hardships import add_identifiers

HARMONICS, DAYS = 6, 7
RANGES = 8  # of the score, which identifiers lean to


def _season(x: Tensor, temporal: Tensor) -> tuple[Tensor, Tensor]:
    """Cycles whose shape depends on the day of a week. Columns often tell the hour and the day."""
    streams, rows, columns = x.shape
    period = log_uniform(6, 100, streams, 1, 1).round()
    skips = coin(0.3, streams, 1, 1) * (rand(streams, rows, 1) < log_uniform(0.01, 0.3, streams, 1, 1))
    time = (1 + skips * torch.randint(-1, 3, (streams, rows, 1))).cumsum(1) + rand(streams, 1, 1) * 1e3 // 1
    hour, day = time % period, time // period % DAYS

    orders = torch.arange(1, HARMONICS + 1)
    angles = 2 * math.pi * orders * hour / period
    sizes = orders.repeat(2) ** -(0.3 + 1.5 * rand(streams, 1, 1))
    kinds = blend(randn(streams, 1, 2 * HARMONICS), randn(streams, 2, 2 * HARMONICS), rand(streams, 1, 1))
    is_off = day[..., 0] >= torch.randint(4, DAYS + 2, (streams, 1))
    shape = take_rows(kinds, is_off.long()) * sizes
    season = standardise((torch.cat([angles.sin(), angles.cos()], -1) * shape).sum(-1, keepdim=True))

    is_seasonal = temporal & coin(0.45, streams, 1, 1)
    for column, clock in zip(torch.randperm(columns).tolist(), (hour, day), strict=False):
        x[..., column] = torch.where(is_seasonal & coin(0.7, streams, 1, 1), clock, x[..., column, None])[
            ..., 0
        ]
    return season, is_seasonal


def _level(streams: int, rows: int) -> Tensor:
    """A trend, a random walk and a few shifts."""
    time = torch.arange(rows)[:, None] / rows
    trend = randn(streams, 1, 1) * 3 * time ** log_uniform(0.5, 3, streams, 1, 1) * coin(0.2, streams, 1, 1)
    walk = randn(streams, rows, 1) * log_uniform(0.003, 0.5, streams, 1, 1) * coin(0.15, streams, 1, 1)
    jumps = (rand(streams, rows, 1) < log_uniform(3e-4, 1e-2, streams, 1, 1)) * coin(0.15, streams, 1, 1)
    return trend + (walk + jumps * randn(streams, rows, 1) * log_uniform(0.3, 20, streams, 1, 1)).cumsum(1)


def _lingering(y: Tensor, kept: Tensor) -> Tensor:
    """Each value keeps this share of the one before."""
    rows = y.shape[1]
    response = torch.fft.rfft(kept ** torch.arange(rows)[:, None], 2 * rows, 1)
    return standardise(torch.fft.irfft(torch.fft.rfft(y, 2 * rows, 1) * response, 2 * rows, 1)[:, :rows])


def shape_target(x: Tensor, scores: Tensor, temporal: Tensor, identifiers: float) -> tuple[Tensor, Tensor]:
    """The features, and a float64 target (streams, rows). The second score scales season and noise."""
    streams, rows, _ = x.shape

    def some(share: float) -> Tensor:
        return coin(share, streams, 1, 1)

    y, other = standardise(scores).split(1, -1)
    if identifiers:
        ranges = (torch.special.ndtr(y[..., 0]) * RANGES).long().clamp_max(RANGES - 1)
        x = add_identifiers(x, ranges, RANGES, identifiers)
    season, is_seasonal = _season(x, temporal)
    season = season * (1 + other * rand(streams, 1, 1) * 0.5 * some(0.4))
    y = blend(y, season, rand(streams, 1, 1) ** 0.4 * is_seasonal)

    slow = smooth_noise(streams, rows, 2, log_uniform(1, 300, streams, 2, 1))
    log_size = other.clamp(-3, 3) * some(0.4) + slow[..., :1] * (temporal & some(0.5))
    log_size = log_size * rand(streams, 1, 1) * 0.8 + randn(streams, rows, 1) * rand(streams, 1, 1) ** 2 * 0.8
    noise = blend(randn(streams, rows, 1), slow[..., 1:], rand(streams, 1, 1) * (temporal & some(0.6)))
    y = y + noise * log_size.exp() * log_uniform(0.03, 0.8, streams, 1, 1)
    y = _lingering(y, (1 - log_uniform(0.02, 0.8, streams, 1, 1)) * (temporal & some(0.3)))
    y = (y + _level(streams, rows) * (temporal | some(0.2))).double()

    skewed = (standardise(y).clamp(-6, 6) * log_uniform(0.15, 1.2, streams, 1, 1)).exp()
    y = torch.where(some(0.3), skewed, y)
    y = torch.where(some(0.12), torch.poisson(skewed * log_uniform(0.3, 300, streams, 1, 1)), y)
    y = torch.where(
        some(0.06), (standardise(y) * torch.where(some(0.7), 1, -1) + randn(streams, 1, 1)).relu(), y
    )
    y = torch.where(some(0.05), (standardise(y) * log_uniform(1, 8, streams, 1, 1)).round(), y)
    is_wild = (rand(streams, rows, 1) < log_uniform(3e-4, 5e-3, streams, 1, 1)) & some(0.08)
    y = y + is_wild * randn(streams, rows, 1) * log_uniform(5, 1e6, streams, 1, 1) * y.std(1, keepdim=True)
    return x, y[..., 0]
