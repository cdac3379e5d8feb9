"""From the trace of one pass to rows of the tidy table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tfmcache.evaluation.grid import Measurement, Result
from tfmcache.evaluation.metrics import WARMUP_ROWS, Scorecard, answers

WINDOW = 1000  # rows per point of the curve over time, and rows that give the accuracy before a drift
EARLY_EDGES = (0, 10, 20, 50, 100, 200, 500, 1000)
RECOVERY_WINDOW = 100
RECOVERY_SHARE = 0.9


@dataclass(frozen=True)
class Pass:
    """A trace and the settings that reading it takes."""

    trace: Result
    drifts: tuple[int, ...] = ()
    delay: int = 0
    queries: int = 1
    warmup: int = WARMUP_ROWS
    timing_warmup: int = 100

    @property
    def hits(self) -> np.ndarray:
        return answers(self.trace["probabilities"]) == self.trace["y"]


def _metrics(values: dict[str, float | None], **coordinates: int) -> Iterator[Measurement]:
    return (coordinates | {"metric": name, "value": value} for name, value in values.items())


def scores(run: Pass) -> Iterator[Measurement]:
    scorecard = Scorecard(run.warmup, run.delay)
    scorecard.update(run.trace["y"], run.trace["probabilities"])
    return _metrics(scorecard.summary())


def timing(run: Pass) -> Iterator[Measurement]:
    ms = 1000 * run.trace["seconds"][run.timing_warmup :]
    yield from _metrics({"cpu_ms_per_row": 1000 * float(run.trace["cpu_seconds"]) / len(run.trace["y"])})
    if len(ms):
        median, p99 = np.percentile(ms, [50, 99])
        yield from _metrics(
            {"ms_per_row": ms.mean(), "median_ms": median, "p99_ms": p99, "call_ms": median * run.queries}
        )


def _curve(hits: np.ndarray, edges: Iterable[int], metric: str, axis: str = "row") -> Iterator[Measurement]:
    """Accuracy between consecutive edges, placed at the later one; an unfinished window is left out."""
    for start, stop in pairwise(edge for edge in edges if edge <= len(hits)):
        yield {axis: stop, "metric": metric, "value": hits[start:stop].mean()}


def windows(run: Pass) -> Iterator[Measurement]:
    hits, first = run.hits, Scorecard(run.warmup, run.delay).first_scored
    edges = [first, *range((first // WINDOW + 1) * WINDOW, len(hits) + 1, WINDOW)]
    return _curve(hits, edges, "window_accuracy")


def cold_start(run: Pass) -> Iterator[Measurement]:
    return _curve(run.hits, EARLY_EDGES, "early_accuracy")


def recovery(run: Pass) -> Iterator[Measurement]:
    """For each drift, the rows until a window wholly after it regains 90% of the accuracy before it."""
    hits = run.hits
    for drift, stop in pairwise((*run.drifts, len(hits))):
        before, after = hits[max(drift - WINDOW, 0) : drift].mean(), hits[drift:stop]
        total = np.concatenate([[0], after.cumsum()])
        rolling = (total[RECOVERY_WINDOW:] - total[:-RECOVERY_WINDOW]) / RECOVERY_WINDOW
        regained = np.flatnonzero(rolling >= RECOVERY_SHARE * before)
        rows = regained[0] + RECOVERY_WINDOW if len(regained) else np.inf  # not before the next drift
        yield from _metrics({"accuracy_before": before, "recovery_rows": rows}, drift=drift)
        edges = range(0, 3 * WINDOW + 1, RECOVERY_WINDOW)
        yield from (
            {"drift": drift} | point for point in _curve(after, edges, "drift_accuracy", "since_drift")
        )


MEASURES: dict[str, Callable[[Pass], Iterator[Measurement]]] = {
    measure.__name__: measure for measure in (scores, timing, windows, cold_start, recovery)
}
