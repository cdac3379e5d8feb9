"""The fast weights' inputs: whether a cell lies in a range. They only append, so weights stay valid."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty

FEW_VALUES = 32  # up to here each value has an indicator, as a category needs
UNORDERED_VALUES = 8  # and up to here thresholds would add nothing
COMMON_SHARE = 0.05  # in other columns, a value this common has one too
THRESHOLDS = 24  # per column, at even quantiles
THRESHOLD_SCALE = 0.2  # a column's thresholds move together, so each counts for less


class Indicators:
    def __init__(self) -> None:
        self.reviewed = np.zeros((), np.int64)  # columns
        self.column = empty(0, dtype=np.int64)
        self.ranges = empty(4, 0, 1)  # each indicator's low end, high end, scale and mean

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(columns, rows) -> (rows, indicators). A missing cell lies in no range."""
        cells, ranges = x.take(self.column, 0), self.ranges
        inside = ((cells >= ranges[0]) & (cells <= ranges[1])).astype(np.float32)
        inside *= ranges[2]
        inside -= ranges[3]
        return inside.T

    def review(self, sample: np.ndarray, inputs: int, thresholds: int = THRESHOLDS) -> None:
        """Add what the columns of a sample (columns, rows) lack."""
        room = min(max(inputs // max(len(sample), 1), 2), FEW_VALUES + THRESHOLDS)
        most = min(2 * room, FEW_VALUES + THRESHOLDS)  # so that the first rows do not decide for good
        columns, ranges = [self.column], [self.ranges]
        for column, cells in enumerate(sample):
            low, high = self.ranges[:2, self.column == column, 0]
            low, high = _missing_ranges(cells, low, high, room, thresholds)[
                : min(max(most - len(low), 0), room)
            ].T
            scale = np.where((low < high) & (low > -np.inf), THRESHOLD_SCALE, 1)
            mean = ((cells >= low[:, None]) & (cells <= high[:, None])).mean(1) * scale
            columns.append(np.full(len(low), column))
            ranges.append(np.stack([low, high, scale, mean], dtype=np.float32)[..., None])
        self.reviewed = np.array(len(sample), np.int64)
        self.column, self.ranges = np.concatenate(columns), np.concatenate(ranges, 1)


def _missing_ranges(
    cells: np.ndarray, low: np.ndarray, high: np.ndarray, room: int, thresholds: int
) -> np.ndarray:
    """(ranges, 2), the most needed first, given the ranges that the column has."""
    present = np.sort(cells[~np.isnan(cells)])
    values, counts = np.unique(present, return_counts=True)
    wanted = [(-np.inf, np.inf)] if 0 < len(present) < len(cells) and -np.inf not in low else []
    is_common = counts >= (2 if len(values) <= min(FEW_VALUES, room) else max(COMMON_SHARE * len(present), 3))
    by_count = np.argsort(-counts, kind="stable")
    wanted += [(v, v) for v in values[by_count][is_common[by_count]] if len(values) > 1 and v not in high]
    if thresholds and len(values) > min(UNORDERED_VALUES, room):
        # Quantiles leave out a dominant value, such as the zeros of an amount.
        spread = np.repeat(values, np.minimum(counts, max(len(present) // UNORDERED_VALUES, 1)))
        count = min(thresholds, max(room - len(wanted), 1))
        cuts = np.unique(spread[len(spread) * np.arange(1, count + 1) // (count + 1)])
        taken = np.append(np.searchsorted(spread, low[low < high]), 0)
        distance = np.abs(np.searchsorted(spread, cuts)[:, None] - taken).min(1)
        wanted += [(cut, np.inf) for cut in cuts[distance > 0.6 * len(spread) / (count + 1)]]
    return np.array(wanted, np.float32).reshape(-1, 2)
