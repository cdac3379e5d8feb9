"""ROC-AUC and average precision in constant memory."""

import numpy as np

RANKING_SCORES = ("roc_auc", "average_precision")
_MOST_BINS = 8192


class Ranking:
    """One class against the rest: how many rows of either had each probability.

    A bin is the leading bits of the odds as a float, so bins are as fine near 0 and 1 as in between.
    Bits are dropped only when there are too many bins: until then the scores are exact.
    """

    def __init__(self, earlier_rows: float) -> None:
        self._dropped_bits = 0
        self._bins = np.zeros(1, np.int64)  # Before a class appears, its probability is 0.
        self._counts = np.array([[0.0], [earlier_rows]])  # (rows of the class and others, bins)

    def add(self, probability: np.ndarray, is_class: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            odds = np.abs(probability / (1 - probability.clip(max=1)))
        bins = np.concatenate([self._bins, odds.view(np.int64) >> self._dropped_bits])
        counts = np.concatenate([self._counts, [is_class, ~is_class]], axis=1)
        order = bins.argsort(kind="stable")
        bins = bins[order]
        while len(starts := np.flatnonzero(np.diff(bins, prepend=-1))) > _MOST_BINS:
            bins >>= 1
            self._dropped_bits += 1
        self._bins, self._counts = bins[starts], np.add.reduceat(counts[:, order], starts, axis=1)

    def scores(self) -> dict[str, float | None]:
        hits, misses = self._counts[:, ::-1]  # from the most probable down
        found, wrong = hits.cumsum(), misses.cumsum()
        if not found[-1] or not wrong[-1]:
            return dict.fromkeys(RANKING_SCORES)
        return {
            "roc_auc": float(misses @ (found - hits / 2) / (found[-1] * wrong[-1])),
            "average_precision": float(hits @ (found / (found + wrong)) / found[-1]),
        }
