"""Test-then-train scores in constant memory, beside the two trivial baselines."""

from statistics import fmean
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import INTERVAL, SMALLEST_PROBABILITY
from tfmcache.streams.files import is_labelled

NO_ANSWER = -1
WARMUP_ROWS = 100
RANKING_SCORES = ("roc_auc", "average_precision")
_MOST_BINS = 8192
_CONFIDENCE_BINS = 15
_CURVE_POINTS = 200
_FIRST_WINDOW = 100
_SHOWN_ROWS = 200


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


class Card:
    """Scores every labelled row once `warmup` labels are due; chunk sizes do not matter.

    The baselines know a label once `delay` further rows have been predicted.
    """

    NONE: float  # in place of a label
    SERIES: tuple[str, ...]  # the model, then its two baselines

    def __init__(self, warmup: int = WARMUP_ROWS, delay: int = 0) -> None:
        if warmup < 0 or delay < 0:
            raise InputError(f"the warm-up and the delay must be 0 or more, not {warmup} and {delay}")
        self.first_scored = warmup + delay  # no learner can answer before its first label arrives
        self.rows, self._delay, self._newest = 0, delay, self.NONE
        self._waiting = np.full(0, self.NONE)
        self._window = _FIRST_WINDOW
        self._by_window = np.zeros((4, _CURVE_POINTS))  # scored rows, then a sum for each series

    def _advance(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each of the next rows: its position, the label that arrives just before it, and the newest."""
        queue = np.concatenate([self._waiting, y])
        due = max(0, len(queue) - self._delay - 1)
        arrived = np.concatenate([np.full(len(y) - due, self.NONE), queue[:due]])
        latest = np.maximum.accumulate(np.where(is_labelled(arrived), np.arange(len(y)), -1))
        newest = np.where(latest >= 0, arrived[latest], self._newest)
        self._waiting, self._newest, self.rows = queue[due:], newest[-1], self.rows + len(y)
        return np.arange(self.rows - len(y), self.rows), arrived, newest

    def _add_to_curve(self, position: np.ndarray, values: np.ndarray) -> None:
        while self.rows > self._window * _CURVE_POINTS:  # Merge neighbours, to keep the size fixed.
            self._by_window = widened(self._by_window[:, ::2] + self._by_window[:, 1::2], _CURVE_POINTS)
            self._window *= 2
        self._by_window += [np.bincount(position // self._window, v, _CURVE_POINTS) for v in (None, *values)]

    def curve(self) -> dict[str, list[float]]:
        """Each series' accuracy or mean absolute error in at most 200 equal windows, which end at `row`."""
        used = np.flatnonzero(self._by_window[0])
        means = (self._by_window[1:, used] / self._by_window[0, used]).tolist()
        ends = np.minimum((used + 1) * self._window, self.rows).tolist()
        return {"row": ends, **dict(zip(self.SERIES, means, strict=True))}


class Scorecard(Card):
    NONE, SERIES = NO_ANSWER, ("tfmcache", "No-Change", "Majority")

    def __init__(self, warmup: int = WARMUP_ROWS, delay: int = 0) -> None:
        super().__init__(warmup, delay)
        self._arrived = np.zeros(1, np.int64)  # labels, by class
        self._by_class = np.zeros((3, 0))  # true, predicted, both
        self._rankings: list[Ranking] = []
        self._loss = 0.0
        self._overconfidence = np.zeros(_CONFIDENCE_BINS)

    def update(self, y: np.ndarray, probabilities: np.ndarray) -> None:
        """`y` is (rows,), -1 for no label. `probabilities` is (rows, classes); all zeros is no answer."""
        y, probabilities = np.asarray(y, np.int64), np.asarray(probabilities, np.float64)
        if probabilities.ndim != 2 or len(probabilities) != len(y) or not np.isfinite(probabilities).all():
            raise ValueError(f"expected finite probabilities for {len(y)} rows, got {probabilities.shape}")
        if not len(y):
            return
        position, arrived, no_change = self._advance(y)
        before = widened(self._arrived, arrived.max() + 1)
        counts = before + np.cumsum(arrived[:, None] == np.arange(len(before)), axis=0)  # (rows, classes)
        self._arrived, majority = counts[-1].copy(), np.where(no_change >= 0, counts.argmax(1), NO_ANSWER)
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
        self._add_to_curve(position[scored], np.array([answer, no_change[scored], majority[scored]]) == y)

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


class RegressionCard(Card):
    """Keeps roots of sums of squares, and measures from the first target, to work at any scale and offset."""

    NONE, SERIES = np.nan, ("tfmcache", "last target", "running mean")

    def __init__(self, warmup: int = WARMUP_ROWS, delay: int = 0) -> None:
        super().__init__(warmup, delay)
        self._origin, self._arrived = np.nan, np.zeros(2)  # the targets' count and sum
        self._errors, self._intervals = np.zeros(3), np.zeros(3)  # by series; given, right, summed width
        self._first, self._mean, self._spread = np.nan, 0.0, 0.0  # of the scored targets
        self.newest_rows = np.zeros((0, 5))  # row, target, forecast, low, high

    @np.errstate(all="ignore")
    def update(self, y: np.ndarray, forecasts: np.ndarray) -> None:
        """`y` is (rows,). `forecasts` is (rows, 3): a value and its interval. NaN is none of either."""
        if not len(y):
            return
        position, arrived, last = self._advance(y)
        self.newest_rows = np.vstack([self.newest_rows, np.c_[position + 1, y, forecasts]])[-_SHOWN_ROWS:]
        if np.isnan(self._origin) and (has_come := is_labelled(arrived)).any():
            self._origin = arrived[has_come][0]
        sums = self._arrived + np.nancumsum(np.c_[is_labelled(arrived), arrived - self._origin], axis=0)
        self._arrived, mean = sums[-1].copy(), self._origin + sums[:, 1] / sums[:, 0]
        scored = is_labelled(y) & is_labelled(last) & (position >= self.first_scored)
        if not scored.any():
            return
        y, last, mean, (value, low, high) = y[scored], last[scored], mean[scored], forecasts[scored].T
        errors = np.abs([np.where(np.isnan(value), mean, value), last, mean] - y)
        self._errors = np.hypot(self._errors, np.hypot.reduce(errors, axis=1))
        self._intervals += [(low <= high).sum(), ((low <= y) & (y <= high)).sum(), np.nansum(high - low)]

        # Chan's rule for joining two variances.
        before = self._by_window[0].sum()
        self._first = self._first if before else y[0]
        y = y - self._first
        shift, share = y.mean() - self._mean, len(y) / (before + len(y))
        self._spread = np.hypot.reduce(np.r_[self._spread, shift * np.sqrt(before * share), y - y.mean()])
        self._mean += shift * share
        self._add_to_curve(position[scored], errors)

    @np.errstate(all="ignore")
    def summary(self) -> dict[str, Any]:
        """Plain numbers, ready for JSON; None where a score is undefined."""
        (scored, *absolute), (given, covered, width) = self._by_window.sum(axis=1), self._intervals
        scores = {"coverage": covered / scored if given else np.nan, "width": width / given}
        for prefix, total, norm in zip(
            ("", "last_target_", "running_mean_"), absolute, self._errors, strict=True
        ):
            own = {"r2": 1 - (norm / self._spread) ** 2, "mae": total / scored, "rmse": norm / scored**0.5}
            scores |= {prefix + key: value for key, value in own.items()}
        finite = {key: float(value) if np.isfinite(value) else None for key, value in scores.items()}
        return {"rows": self.rows, "scored": int(scored), **finite}


def score(y: np.ndarray, given: np.ndarray, warmup: int = WARMUP_ROWS, delay: int = 0) -> dict[str, Any]:
    """The summary of a whole stream, from its probabilities or its forecasts."""
    card = (RegressionCard if y.dtype.kind == "f" else Scorecard)(warmup, delay)
    card.update(y, given)
    return card.summary()


def answers(probabilities: np.ndarray) -> np.ndarray:
    """The most probable class of each row, or NO_ANSWER for a row of zeros."""
    return np.where(probabilities.any(axis=1), widened(probabilities, 1).argmax(axis=1), NO_ANSWER)


def with_interval(answers: np.ndarray) -> np.ndarray:
    """A regressor's answers as (rows, 3): the mean, and the ends of the interval that is scored."""
    from tfmcache.models.targets import quantiles  # Imports torch.

    return np.column_stack([answers[:, 0], quantiles(answers, INTERVAL)])


def widened(array: np.ndarray, size: int) -> np.ndarray:
    """Zeros appended along the last axis, up to `size`."""
    if (missing := size - array.shape[-1]) <= 0:
        return array
    return np.concatenate([array, np.zeros((*array.shape[:-1], missing), array.dtype)], axis=-1)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole > 0 else None
