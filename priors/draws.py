"""Random building blocks. Tensors are (streams, rows, columns) unless a comment says otherwise."""

import math

import torch
from torch import Tensor, rand, randn


def log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.exp(rand(shape) * math.log(high / low) + math.log(low))


def coin(probability: float, *shape: int) -> Tensor:
    return rand(shape) < probability


def gumbel(*shape: int) -> Tensor:
    return -torch.log(-torch.log(rand(shape).clamp(1e-9, 1 - 1e-7)))


def standardise(x: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True).sqrt() + 1e-5)


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """table (streams, entries, width) at index (streams, rows)."""
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[-1]))


def smooth_noise(streams: int, rows: int, width: int, correlation_time: Tensor) -> Tensor:
    """Unit-variance noise; correlation_time is (streams, 1 or width, 1), in rows."""
    frequency = torch.fft.rfftfreq(rows) * 2 * math.pi
    steepness = torch.where(coin(0.3, streams, 1, 1), -1.0, -0.5)
    gain = (1 + (frequency * correlation_time) ** 2) ** steepness * (frequency > 0)
    gain = gain / gain.square().mean(-1, keepdim=True).sqrt()
    return torch.fft.irfft(torch.fft.rfft(randn(streams, width, rows)) * gain, rows).mT


def feature_noise(streams: int, rows: int, width: int, temporal: Tensor) -> Tensor:
    """Gaussian or uniform noise, partly autocorrelated and seasonal where temporal (streams, 1, 1) is set."""
    is_uniform = rand(streams, 1, width) < rand(streams, 1, 1) * 2 - 0.5
    white = torch.where(is_uniform, (rand(streams, rows, width) - 0.5) * 12**0.5, randn(streams, rows, width))
    correlation_time = log_uniform(2, 200, streams, 1, 1) * log_uniform(0.3, 3, streams, width, 1)
    slow = smooth_noise(streams, rows, width, correlation_time)

    period = log_uniform(6, 500, streams, 1, 1) * torch.where(coin(0.3, streams, 1, width), 7.0, 1.0)
    phase = torch.arange(rows)[:, None] / period + rand(streams, 1, width)
    sawtooth, wave = (phase.frac() - 0.5) * 12**0.5, (2 * math.pi * phase).sin() * 2**0.5
    season = torch.where(coin(0.3, streams, 1, width), sawtooth, wave)
    seasonal_share = rand(streams, 1, width) * coin(0.35, streams, 1, width) * coin(0.6, streams, 1, 1)
    slow = blend(slow, season, seasonal_share)

    slow_share = (rand(streams, 1, 1) * 1.4 + randn(streams, 1, width) * 0.2).clamp(0, 1) * temporal
    return blend(white, slow, slow_share)


def blend(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    """Mix two unit-variance signals so that `second` has that share of the variance."""
    return first * (1 - share).sqrt() + second * share.sqrt()


def column_relevance(streams: int, columns: int) -> Tensor:
    """Unit-norm weights (streams, 1, columns), zero for irrelevant columns."""
    count = log_uniform(1.3, columns + 0.5, streams, 1, 1)
    count = torch.where(coin(0.35, streams, 1, 1), float(columns), count)
    relevant = rand(streams, 1, columns).argsort(-1) < count
    weight = relevant * torch.exp(randn(streams, 1, columns) * rand(streams, 1, 1) ** 2)
    return weight / weight.norm(dim=-1, keepdim=True)
