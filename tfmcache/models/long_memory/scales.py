"""Brings a numeric target, the targets before it and a row's cells near unit spread, whatever their units."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty
from tfmcache.models.long_memory.ramps import REACH

LARGEST = 1e300  # so that a difference of two targets is finite
RECENT_ROWS = 128
PLAUSIBLE = 300  # typical deviations from the recent median; a target beyond is absurd, or of another era
TARGET_REACH = 20  # in spreads
WILD = 10  # times the range of a column's middle 98%; a cell beyond does not count towards its spread


class Scales:
    def __init__(self) -> None:
        self.frame = np.array(
            [0, 0, np.nan, np.nan]
        )  # the target's mean, spread, median and plausible distance
        self.columns = empty(2, 0, 1, dtype=np.float64)  # each one's mean, and one over its spread

    def target(self, y: np.ndarray) -> np.ndarray:
        """NaN for one that is not plausible."""
        mean, spread, median, plausible = self.frame
        y = np.minimum(np.maximum(y, -LARGEST), LARGEST)
        scaled = np.minimum(np.maximum((y - mean) / (spread or 1), -TARGET_REACH), TARGET_REACH)
        return np.where(np.abs(y - median) <= plausible, scaled, np.nan)

    def unscaled(self, scaled: np.ndarray) -> np.ndarray:
        return self.frame[0] + self.frame[1] * scaled.astype(np.float64)

    def follow_target(self, y: np.ndarray, sample: np.ndarray) -> None:
        """The newest rows say what is plausible, and the plausible rows of the sample set the scale."""
        y = y.clip(-LARGEST, LARGEST)
        median = np.quantile(y[-RECENT_ROWS:], 0.5, method="lower")
        distances = np.abs(y - median)
        # Rows at the median are left out, so that a constant stretch or a dominant zero keeps the scale.
        # The added zero keeps a single absurd value from setting it.
        typical = np.quantile(np.append(distances[distances > 0][-RECENT_ROWS:], 0), 0.5, method="lower")
        offsets = (y[sample] - median)[distances[sample] <= PLAUSIBLE * typical] / (typical or 1)
        mean, spread = median + typical * offsets.mean(), typical * offsets.std()
        self.frame = np.array([mean, spread, median, PLAUSIBLE * typical])

    def cells(self, cells: np.ndarray) -> np.ndarray:
        """(columns, rows) in float32. A missing cell stands at the mean."""
        scaled = ((cells - self.columns[0]) * self.columns[1]).astype(np.float32)
        scaled[np.isnan(scaled)] = 0
        return np.minimum(np.maximum(scaled, -REACH, out=scaled), REACH, out=scaled)

    def follow_cells(self, sample: np.ndarray) -> None:
        sample = np.sort(np.where(np.abs(sample) < 1e38, sample, np.nan))  # the missing go last
        last = (~np.isnan(sample)).sum(1, keepdims=True) - 1
        low, high = np.take_along_axis(sample, np.rint(last * [0.01, 0.99]).astype(int), 1).T[..., None]
        counted = np.abs(sample - low) <= np.where(high > low, WILD * (high - low), np.inf)
        count, offsets = counted.sum(1, keepdims=True), np.where(counted, sample - low, 0)
        mean = offsets.sum(1, keepdims=True) / count
        variance = np.square(offsets).sum(1, keepdims=True) / count - mean * mean
        self.columns = np.stack([low + mean, np.where(variance > 0, variance**-0.5, 0)])
