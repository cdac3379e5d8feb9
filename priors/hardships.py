"""What only a long memory copes with: rare classes, identifiers, and classes that leave or come in turn."""

from typing import NamedTuple

import torch
from torch import Tensor, rand, randn

from priors.draws import coin, log_uniform, take_rows

MOST_IDENTIFIERS = 4096  # in a column


class Hardships(NamedTuple):
    """The share of streams that has each."""

    rare: float = 0.0
    identifiers: float = 0.0
    in_turn: float = 0.0  # of the stationary streams
    turnover: float = 0.0  # of those with four classes or more


def rarity(classes: Tensor, slots: int, share: float) -> Tensor:
    """Log odds (streams, 1, slots) by Zipf's law: the last class is 7 to 250 times rarer than the first."""
    streams = len(classes)
    if not share:
        return torch.zeros(streams, 1, slots)
    steepness = (2 + 3.5 * rand(streams, 1)) * coin(share, streams, 1) / classes.log()
    return -(steepness * torch.arange(1, slots + 1).log())[:, None]


def add_identifiers(x: Tensor, y: Tensor, classes: int, share: float) -> Tensor:
    """Up to three columns become identifiers, each of which leans to some classes. Some lean to none."""
    streams, rows, columns = x.shape
    chosen = coin(share, streams, 1)
    # Often they are all there is to go by.
    x = torch.where((chosen & coin(0.35, streams, 1))[..., None], x[:, torch.randperm(rows)], x)
    for turn, column in enumerate(torch.randperm(columns)[:3].tolist()):
        rank = torch.arange(1, MOST_IDENTIFIERS + 1)
        popularity = -rand(streams, 1, 1) * 1.2 * rank.log()
        popularity = popularity - 1e4 * (rank > log_uniform(40, MOST_IDENTIFIERS, streams, 1, 1))
        strength = log_uniform(0.2, 5, streams, 1, 1) * coin(0.8, streams, 1, 1)
        leaning = (randn(streams, classes, MOST_IDENTIFIERS) * strength).log_softmax(1)
        # Each class's distribution takes one unit of a line, so that one search draws every row.
        line = (popularity + leaning).double().softmax(-1).flatten(1).cumsum(1)
        drawn = torch.searchsorted(line, y + rand(streams, rows).double()) % MOST_IDENTIFIERS
        x[..., column] = torch.where(chosen & coin(0.6**turn, streams, 1), drawn, x[..., column])
    return x


def take_turns(x: Tensor, y: Tensor, classes: int, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen streams (streams, 1) are sorted by class, once or several times over, but for a few rows."""
    streams, rows, _ = x.shape
    time = torch.arange(rows) / rows
    place = (rand(streams, classes).argsort(1).gather(1, y) + time) / classes
    place = torch.where(rand(streams, rows) < log_uniform(5e-4, 0.1, streams, 1), rand(streams, rows), place)
    laps = (rand(streams, rows) * log_uniform(1, 16, streams, 1).long()).long()
    order = torch.where(chosen, laps + place, time).argsort(1)
    return take_rows(x, order), y.gather(1, order)


def replace_classes(y: Tensor, concepts: Tensor, classes: Tensor, share: float) -> Tensor:
    """Every other concept has classes of its own, so an old one may be gone for good."""
    half = classes // 2
    replaced = y % half + half * (concepts.argmax(-1) % 2)
    return torch.where(coin(share, len(y), 1) & (half > 1), replaced, y)
