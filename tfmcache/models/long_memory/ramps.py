"""Piecewise-linear inputs, which keep the precision that a numeric target needs and a threshold loses."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty

RAMPS, OVERLAP = 14, 2  # per column, between even quantiles; each spans this many of the gaps
RAMP_SCALE, LINE_SCALE = 0.5, 0.6
REACH = 6  # in spreads: scaled cells go no further


class Ramps:
    """They only append, and their ends follow the columns' quantiles, so a trend never runs out of them."""

    def __init__(self) -> None:
        self.column = empty(0, dtype=np.int64)
        self.levels = empty(2, 0)  # the quantiles of each one's ends; NaN for a line over the whole reach
        self.shapes = empty(4, 0, 1)  # each one's middle, slope, and lowest and highest output

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        """(columns, rows) -> (ramps, rows)."""
        inputs, (middle, slope, low, high) = scaled.take(self.column, 0), self.shapes
        inputs -= middle
        inputs *= slope
        return np.minimum(np.maximum(inputs, low, out=inputs), high, out=inputs)

    def add(self, lines: np.ndarray, curves: np.ndarray, room: int) -> None:
        """Give the first columns a line and the second up to `room` ramps, where they have none."""
        lines, count = np.setdiff1d(lines, self.column), min(room, RAMPS)
        curves = np.setdiff1d(curves, self.column[~np.isnan(self.levels[0])])
        knots = np.linspace(0, 1, count + (overlap := max(count * OVERLAP // RAMPS, 1)))
        levels = np.tile([knots[:count], knots[overlap:]], len(curves))
        self.column = np.concatenate([self.column, lines, curves.repeat(count)])
        self.levels = np.concatenate([self.levels, np.full((2, len(lines)), np.nan), levels], 1)

    def follow(self, sample: np.ndarray) -> None:
        """Move the ends to the quantiles of a scaled sample (columns, rows)."""
        is_line, levels = np.isnan(self.levels[0]), np.nan_to_num(self.levels)
        start, end = np.sort(sample)[self.column, np.rint(levels * (sample.shape[1] - 1)).astype(int)]
        mean, span = 1 - levels.mean(0), end - start + 1e-4
        ramps = [start + mean * span, RAMP_SCALE / span, -RAMP_SCALE * mean, RAMP_SCALE * (1 - mean)]
        line = np.array([0, LINE_SCALE, -np.inf, np.inf])[:, None]
        self.shapes = np.where(is_line, line, ramps).astype(np.float32)[..., None]
