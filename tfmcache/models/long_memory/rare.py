"""The linear path for a stream with a rare class, solved under a prior: steps would over-fit its few rows."""

from dataclasses import replace

import numpy as np

from tfmcache.models.long_memory.arrays import softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.indicators import Indicators

RARE_SHARE = 0.1  # of an even split
MOST_CLASSES, MOST_INPUTS = 4, 768  # beyond these, solving costs too much
CLASS_ROWS = 2048  # drawn of each class, at most
HALF_AGE = 16_384  # rows, at which a row counts half
ROWS_PER_WAIT, LONGEST_WAIT = 16, 8  # rare rows for each block between two solves; blocks
BANDS = 6  # of a column's thresholds, which share a weight
BAND_PRIOR, VALUE_PRIOR, LINE_PRIOR, BIAS_PRIOR = 0.06, 0.2, 0.1, 100.0  # variances, in logits
PRIOR_WEIGHT, ROUNDS = 1.0, 3  # a column's own evidence moves its variances, against this many weights' worth
DECAY_ROWS, MOST_DECAY = 120, 5.0
LARGEST_STEP = 6  # in any row's logit


def rarest(y: np.ndarray, classes: int, inputs: int) -> int:
    """The rows of the rarest class, or 0 where the linear path is left to steps."""
    counts = np.bincount(y, minlength=classes)
    rows = int(counts[counts > 0].min())
    return (
        rows if rows < RARE_SHARE * counts.mean() and classes <= MOST_CLASSES and inputs <= MOST_INPUTS else 0
    )


def is_due(block: int, rarest: int) -> bool:
    return block % min(max(rarest // ROWS_PER_WAIT, 1), LONGEST_WAIT) == 0


def settings(config: LongMemoryConfig, rarest: int) -> LongMemoryConfig:
    """Steps leave the linear path alone, and the network decays the more, the fewer rare rows there are."""
    least = max(config.least_decay, min(DECAY_ROWS / rarest, MOST_DECAY))
    return replace(config, linear_rate=0, least_decay=least, most_decay=max(config.most_decay, least))


def draw_by_class(y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers, and how many rows each stands for."""
    stands_for = (np.bincount(y) / CLASS_ROWS).clip(1)[y]
    rows = np.flatnonzero(np.random.default_rng(seed).random(len(y)) * stands_for < 1)
    return rows, stands_for[rows] / (1 + (len(y) - rows) / HALF_AGE)


def solved(
    linear: np.ndarray,
    indicators: Indicators,
    counts: np.ndarray,
    inputs: np.ndarray,
    added: np.ndarray,
    y: np.ndarray,
) -> np.ndarray:
    """The layer (inputs + 1, classes) after a Newton step for each class against the commonest."""
    basis, group, start = _basis(indicators)
    commonest = np.bincount(y, counts).argmax()
    linear, x = linear - linear[:, [commonest]], inputs @ basis[1:] + basis[0]
    for label in np.flatnonzero(np.arange(linear.shape[1]) != commonest):
        logits = inputs @ linear[1:] + linear[0]
        chance, logits = softmax(logits + added)[:, label], logits[:, label]
        curvature = counts * chance * (1 - chance)
        weighed = x * np.sqrt(curvature, dtype=np.float32)[:, None]
        gram, moments = (
            weighed.T @ weighed,
            (curvature * logits + counts * ((y == label) - chance)).astype(np.float32) @ x,
        )
        prior = start
        for _ in range(ROUNDS):
            inverse = np.linalg.inv(gram + np.diag(1 / prior))
            weights, determined = inverse @ moments, 1 - inverse.diagonal() / prior
            sizes, evidence = (
                np.bincount(group, each) + PRIOR_WEIGHT for each in (weights**2 / start, determined.clip(0))
            )
            prior = start * (sizes / evidence)[group]
        step = max(np.abs(x @ weights.astype(np.float32) - logits).max() / LARGEST_STEP, 1)
        linear[:, label] += (basis @ weights - linear[:, label]) / step
    return linear


def _basis(indicators: Indicators) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Smooth directions (inputs + 1, directions), each one's group, and its variance before any evidence.

    They are the bias, each common value, each band of thresholds, and a line through each column's ranks.
    """
    column, (low, high, scale, mean) = indicators.column, indicators.ranges[..., 0]
    is_threshold, share = scale < 1, mean / scale
    key = np.where(
        is_threshold, column * (BANDS + 1) + (share * BANDS).astype(int), -1 - np.arange(len(column))
    )
    keys, first, which = np.unique(key, return_index=True, return_inverse=True)
    bands = (which[:, None] == np.arange(len(keys))) / (scale * np.bincount(which)[which])[:, None]
    is_in = column[:, None] == (columns := np.unique(column))
    thresholds = (is_in.T @ is_threshold.astype(float))[columns.searchsorted(column)]
    # A value's rank is the share of its column's cells that lie below it, and half of its own.
    ranks = ((column[:, None] == column) & (low == high) & (low[:, None] > low)) @ share + share / 2
    slopes = np.where(
        thresholds > 0, is_threshold / scale / thresholds.clip(1), (low == high) * (ranks - 0.5)
    )
    basis = np.zeros((1 + len(column), 1 + len(keys) + len(columns)), np.float32)
    basis[0, 0], basis[1:, 1:] = 1, np.c_[bands, is_in * slopes[:, None] * 12**0.5]
    start = np.r_[BIAS_PRIOR, np.where(keys < 0, VALUE_PRIOR, BAND_PRIOR), np.full(len(columns), LINE_PRIOR)]
    return basis, np.r_[0, 1 + 2 * column[first], 2 + 2 * columns], start
