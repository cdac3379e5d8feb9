"""A learner's answers in few calls, since for one row the calls cost more than the arithmetic."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty, grown
from tfmcache.models.long_memory.fast_weights import AVERAGE, FastWeights
from tfmcache.models.long_memory.indicators import Indicators

ZERO = empty()  # quicker than a Python number


class Reader:
    """`FastWeights.logits` from raw rows, with the indicators' scales folded into the weights."""

    def __init__(
        self, origin: np.ndarray, indicators: Indicators, weights: FastWeights, log_shares: np.ndarray
    ) -> None:
        self.column, self.origin, self.columns = indicators.column, origin[indicators.column], len(origin)
        self.low, self.high, scale, mean = indicators.ranges.transpose(0, 2, 1)  # each (1, indicators)
        second, width, classes = weights.second[AVERAGE], len(weights.read_outs) - 1, len(log_shares)
        first = np.concatenate([weights.first[AVERAGE], grown(weights.linear[AVERAGE], classes)], 1)
        self.first, self.first_bias = first[1:] * scale.T, first[:1] - mean @ first[1:]
        self.second, self.second_bias, self.width = second[1:], second[:1], width
        # The last two read-outs have no weights: they are the linear path's and the tallies'.
        last = np.concatenate([grown(weights.read_outs, classes), empty(width + 1, 2, classes)], 1)
        self.last, self.last_bias = last[1:].reshape(width, -1), last[:1] + log_shares

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(rows, read-outs + 2, classes)."""
        cells = (grown(x, self.columns, fill=np.nan).take(self.column, 1) - self.origin).astype(np.float32)
        first = ((cells >= self.low) & (cells <= self.high)).astype(np.float32).dot(self.first)
        first += self.first_bias
        second = np.maximum(first[:, : self.width], ZERO).dot(self.second)
        second += self.second_bias
        logits = np.maximum(second, ZERO).dot(self.last).reshape(len(x), *self.last_bias.shape[1:])
        logits += self.last_bias
        logits[:, :-1] += first[:, None, self.width :]
        return logits
