"""Test-then-train scores in constant memory, beside the two trivial baselines."""

from statistics import fmean
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import SMALLEST_PROBABILITY

NO_ANSWER = -1
WARMUP_ROWS = 100
RANKING_SCORES = ("roc_auc", "average_precision")
_MOST_BINS = 8192
_CONFIDENCE_BINS = 15
_CURVE_POINTS = 200
_FIRST_WINDOW = 100


class Baselines:
    """No-Change and Majority. A label is known once `delay` further rows have been predicted."""

    def __init__(self, delay: int = 0) -> None:
        self._hidden_rows = delay + 1
        self._waiting = np.empty(0, np.int64)
        self._newest = NO_ANSWER
        self._counts = np.zeros(1, np.int64)

    def predict(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both baselines' answers for the next rows, whose labels are `y` (-1: none)."""
        queue = np.concatenate([self._waiting, y])
        due = max(0, len(queue) - self._hidden_rows)
        self._waiting = queue[due:]
        # The label that arrives just before each row.
        arrived = np.concatenate([np.full(len(y) - due, NO_ANSWER), queue[:due]])
        latest = np.maximum.accumulate(np.where(arrived >= 0, np.arange(len(y)), -1))
        no_change = np.where(latest >= 0, arrived[latest], self._newest)

        before = widened(self._counts, arrived.max() + 1)
        counts = before + np.cumsum(arrived[:, None] == np.arange(len(before)), axis=0)  # (rows, classes)
        self._newest, self._counts = int(no_change[-1]), counts[-1].copy()
        return no_change, np.where(no_change >= 0, counts.argmax(axis=1), NO_ANSWER)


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


class Scorecard:
    """Scores every labelled row once `warmup` labels are due; chunk sizes do not matter."""

    def __init__(self, warmup: int = WARMUP_ROWS, delay: int = 0) -> None:
        if warmup < 0 or delay < 0:
            raise InputError(f"the warm-up and the delay must be 0 or more, not {warmup} and {delay}")
        self.first_scored = warmup + delay  # no learner can answer before its first label arrives
        self.rows = 0
        self._baselines = Baselines(delay)
        self._by_class = np.zeros((3, 0))  # true, predicted, both
        self._rankings: list[Ranking] = []
        self._loss = 0.0
        self._overconfidence = np.zeros(_CONFIDENCE_BINS)
        self._window = _FIRST_WINDOW
        self._by_window = np.zeros((4, _CURVE_POINTS))  # scored; right by the model, No-Change, Majority

    def update(self, y: np.ndarray, probabilities: np.ndarray) -> None:
        """`y` is (rows,), -1 for no label. `probabilities` is (rows, classes); all zeros is no answer."""
        y, probabilities = np.asarray(y, np.int64), np.asarray(probabilities, np.float64)
        if probabilities.ndim != 2 or len(probabilities) != len(y) or not np.isfinite(probabilities).all():
            raise ValueError(f"expected finite probabilities for {len(y)} rows, got {probabilities.shape}")
        if not len(y):
            return
        position = np.arange(self.rows, self.rows + len(y))
        self.rows += len(y)
        no_change, majority = self._baselines.predict(y)
        scored = (y >= 0) & (position >= self.first_scored)
        classes = max(probabilities.shape[1], y.max() + 1, self._by_class.shape[1], 1)
        y, probabilities = y[scored], widened(probabilities[scored], classes)

        answer, confidence = answers(probabilities), probabilities.max(axis=1)
        right = answer == y
        tallies = [np.bincount(codes, minlength=classes) for codes in (y, answer[answer >= 0], y[right])]
        self._rankings += [Ranking(self._by_class[0].sum()) for _ in range(len(self._rankings), classes)]
        for code, ranking in enumerate(self._rankings):
            ranking.add(probabilities[:, code], y == code)
        self._by_class = widened(self._by_class, classes) + tallies
        self._loss -= np.log(probabilities[np.arange(len(y)), y].clip(SMALLEST_PROBABILITY)).sum()
        bins = (confidence * _CONFIDENCE_BINS).astype(int).clip(0, _CONFIDENCE_BINS - 1)
        self._overconfidence += np.bincount(bins, confidence - right, _CONFIDENCE_BINS)
        self._add_to_curve(position[scored], [y == y, right, no_change[scored] == y, majority[scored] == y])

    def summary(self) -> dict[str, Any]:
        """Plain numbers, ready for JSON; None where a score is undefined."""
        scored, right, no_change, majority = self._by_window.sum(axis=1)
        true, predicted, both = self._by_class
        by_chance = true @ predicted / max(scored, 1)
        positive, by_class = self.positive_class(), self.by_class()
        ranked = by_class if positive is None else [by_class[positive]]
        ranked = [scores for scores in ranked if scores["roc_auc"] is not None]
        return {
            "rows": self.rows,
            "scored": int(scored),
            "accuracy": _ratio(right, scored),
            "balanced_accuracy": _ratio((both[true > 0] / true[true > 0]).sum(), (true > 0).sum()),
            "kappa": _ratio(right - by_chance, scored - by_chance),
            "kappa_t": _ratio(right - no_change, scored - no_change),
            **{key: fmean(scores[key] for scores in ranked) if ranked else None for key in RANKING_SCORES},
            "log_loss": _ratio(self._loss, scored),
            "calibration_error": _ratio(np.abs(self._overconfidence).sum(), scored),
            "no_change": _ratio(no_change, scored),
            "majority": _ratio(majority, scored),
        }

    def positive_class(self) -> int | None:
        """The rarer of two classes, whose ranking scores are reported. More classes are averaged."""
        true = self._by_class[0]
        present = np.flatnonzero(true)[::-1]
        return int(present[true[present].argmin()]) if len(present) == 2 else None

    def by_class(self) -> list[dict[str, Any]]:
        return [
            {"scored": int(true), "recall": _ratio(both, true), **ranking.scores()}
            for (true, _, both), ranking in zip(self._by_class.T, self._rankings, strict=True)
        ]

    def curve(self) -> dict[str, list[float]]:
        """Accuracy in at most 200 equal windows; `row` is where each one ends."""
        used = np.flatnonzero(self._by_window[0])
        accuracy, no_change, majority = (self._by_window[1:, used] / self._by_window[0, used]).tolist()
        ends = np.minimum((used + 1) * self._window, self.rows).tolist()
        return {"row": ends, "accuracy": accuracy, "no_change": no_change, "majority": majority}

    def _add_to_curve(self, position: np.ndarray, hits: list[np.ndarray]) -> None:
        while self.rows > self._window * _CURVE_POINTS:  # Merge neighbours, to keep the size fixed.
            self._by_window = widened(self._by_window[:, ::2] + self._by_window[:, 1::2], _CURVE_POINTS)
            self._window *= 2
        self._by_window += [np.bincount(position // self._window, hit, _CURVE_POINTS) for hit in hits]


def score(
    y: np.ndarray, probabilities: np.ndarray, warmup: int = WARMUP_ROWS, delay: int = 0
) -> dict[str, Any]:
    """The summary of a whole stream."""
    scorecard = Scorecard(warmup, delay)
    scorecard.update(y, probabilities)
    return scorecard.summary()


def answers(probabilities: np.ndarray) -> np.ndarray:
    """The most probable class of each row, or NO_ANSWER for a row of zeros."""
    return np.where(probabilities.any(axis=1), widened(probabilities, 1).argmax(axis=1), NO_ANSWER)


def widened(array: np.ndarray, size: int) -> np.ndarray:
    """Zeros appended along the last axis, up to `size`."""
    if (missing := size - array.shape[-1]) <= 0:
        return array
    return np.concatenate([array, np.zeros((*array.shape[:-1], missing), array.dtype)], axis=-1)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None
