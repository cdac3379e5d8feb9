"""Makes clean columns look like real ones: nominal, skewed, censored, rounded, constant or missing."""

import torch
from torch import Tensor, rand, randn

from priors.draws import coin, log_uniform, standardise

MAX_LEVELS = 24


def discretise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Turn some columns into ordinal or shuffled codes; also returns which (streams, 1, columns)."""
    streams, _, columns = x.shape
    levels = log_uniform(2, MAX_LEVELS, streams, 1, columns)
    levels = levels.minimum(log_uniform(2, 2 * MAX_LEVELS, streams, 1, 1)).long()
    imbalance = randn(streams, 1, columns) * log_uniform(0.05, 1.5, streams, 1, 1)
    code = (torch.special.ndtr(standardise(x) + imbalance) * levels).long().minimum(levels - 1)
    unused = torch.arange(MAX_LEVELS)[:, None] >= levels
    shuffled = (rand(streams, MAX_LEVELS, columns) + 2 * unused).argsort(1).gather(1, code)
    code = torch.where(coin(0.5, streams, 1, columns), shuffled, code)
    nominal = rand(streams, 1, columns) < rand(streams, 1, 1) * 1.6 - 0.6
    return torch.where(nominal, code.float(), x), nominal


def distort(x: Tensor, nominal: Tensor) -> Tensor:
    streams, rows, columns = x.shape

    def some_columns(share_of_streams: float) -> Tensor:
        chosen = rand(streams, 1, columns) < rand(streams, 1, 1) * 1.5
        return chosen & coin(share_of_streams, streams, 1, 1) & ~nominal

    x = standardise(x)
    x = torch.where(some_columns(0.15), x.maximum(randn(streams, 1, columns) * 0.7 - 0.3), x)
    x = torch.where(some_columns(0.15), (x * 8).round() / 8, x)
    skew = log_uniform(0.2, 1.8, streams, 1, 1) * log_uniform(0.6, 1.5, streams, 1, columns)
    skew = torch.where(coin(0.85, streams, 1, columns), skew, -skew)
    x = torch.where(some_columns(0.35), (x.clamp(-6, 6) * skew).exp(), x)
    x = x * ~(coin(0.15, streams, 1, columns) & coin(0.1, streams, 1, 1))
    missing_rate = log_uniform(0.01, 1.3, streams, 1, columns) * coin(0.4, streams, 1, columns)
    return x.masked_fill(rand(streams, rows, columns) < missing_rate * coin(0.1, streams, 1, 1), torch.nan)
