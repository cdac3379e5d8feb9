"""From the trace of one pass to rows of the tidy table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from tfmcache.evaluation.grid import Measurement, Result, measurements
from tfmcache.evaluation.metrics import WARMUP_ROWS, answers, score
from tfmcache.evaluation.prequential import WINDOW
from tfmcache.limits import INTERVAL

EARLY_EDGES = (0, 10, 20, 50, 100, 200, 500, 1000)
RECOVERY_WINDOW = 100
RECOVERY_SHARE = 0.9
NEAR_DRIFT_OFFSETS = range(-500, 501, 50)
USING_BASELINES = ("no_change", "majority", "kappa_t", "last_target", "running_mean")
FOR_NUMBERS = ("scores", "timing", "growth")  # the measures of a regression stream
ERRORS_KEPT = 500


@dataclass(frozen=True)
class Pass:
    """A trace and the settings that reading it takes."""

    trace: Result
    drifts: tuple[int, ...] = ()
    delay: int = 0
    queries: int = 1
    warmup: int = WARMUP_ROWS
    timing_warmup: int = 100
    usd_per_hour: float = 0.0
    arrivals: bool = False

    @property
    def hits(self) -> np.ndarray:
        return answers(self.trace["probabilities"]) == self.trace["y"]


def _with_intervals(run: Pass) -> np.ndarray:
    """A learner that gives no interval gets one from the quantiles of its newest errors."""
    value, _, high = (forecasts := run.trace["forecasts"]).T
    if run.arrivals or not np.isnan(high).all():
        return forecasts
    errors = pd.Series(run.trace["y"] - value).shift(run.delay + run.queries).rolling(ERRORS_KEPT, 1)
    return np.column_stack([value, *(value + errors.quantile(level) for level in INTERVAL)])


def scores(run: Pass) -> Iterable[Measurement]:
    given = _with_intervals(run) if "forecasts" in run.trace else run.trace["probabilities"]
    numbers = score(run.trace["y"], given, run.warmup, run.delay)
    # The scorecard's baselines know a fixed delay only, and would read labels that have not arrived.
    return measurements(
        {k: v for k, v in numbers.items() if not (run.arrivals and k.startswith(USING_BASELINES))}
    )


def timing(run: Pass) -> Iterable[Measurement]:
    times = {"cpu_ms_per_row": 1000 * run.trace["cpu_seconds"] / len(run.trace["y"])}
    if len(ms := 1000 * run.trace["seconds"][run.timing_warmup :]):
        median, p99 = np.percentile(ms, [50, 99])
        times |= {
            "ms_per_row": ms.mean(),
            "median_ms": median,
            "p99_ms": p99,
            "call_ms": median * run.queries,
        }
        times["usd_per_million_rows"] = 1000 * ms.mean() / 3600 * run.usd_per_hour
    return measurements(times)


def growth(run: Pass) -> Iterable[Measurement]:
    """Memory gained after the first window."""
    if len(resident := run.trace["resident"]) < 2:
        return []
    rows, gained = resident[-1] - resident[0]
    return measurements({"kb_per_row": gained / rows / 1e3, "resident_mb": resident[-1, 1] / 1e6})


def _curve(hits: np.ndarray, edges: Iterable[int], metric: str, axis: str = "row") -> Iterator[Measurement]:
    """Accuracy between consecutive edges, placed at the later one; an unfinished window is left out."""
    for start, stop in pairwise(edge for edge in edges if edge <= len(hits)):
        yield {axis: stop, "metric": metric, "value": hits[start:stop].mean()}


def windows(run: Pass) -> Iterator[Measurement]:
    hits, first = run.hits, run.warmup + run.delay
    edges = [first, *range((first // WINDOW + 1) * WINDOW, len(hits) + 1, WINDOW)]
    return _curve(hits, edges, "window_accuracy")


def cold_start(run: Pass) -> Iterator[Measurement]:
    return _curve(run.hits, EARLY_EDGES, "early_accuracy")


def near_drift(run: Pass) -> Iterator[Measurement]:
    """Short windows on both sides of the first drift."""
    for drift in run.drifts[:1]:
        edges = [drift + offset for offset in NEAR_DRIFT_OFFSETS if drift + offset >= 0]
        for point in _curve(run.hits, edges, "near_drift_accuracy", "since_drift"):
            yield point | {"since_drift": point["since_drift"] - drift}


def recovery(run: Pass) -> Iterator[Measurement]:
    """For each drift, the rows until a window wholly after it regains 90% of the accuracy before it."""
    hits = run.hits
    for drift, stop in pairwise((*run.drifts, len(hits))):
        before, after = hits[max(drift - WINDOW, 0) : drift].mean(), hits[drift:stop]
        total = np.concatenate([[0], after.cumsum()])
        rolling = (total[RECOVERY_WINDOW:] - total[:-RECOVERY_WINDOW]) / RECOVERY_WINDOW
        regained = np.flatnonzero(rolling >= RECOVERY_SHARE * before)
        rows = regained[0] + RECOVERY_WINDOW if len(regained) else np.inf  # not before the next drift
        yield from measurements({"accuracy_before": before, "recovery_rows": rows}, drift=drift)
        edges = range(0, 3 * WINDOW + 1, RECOVERY_WINDOW)
        yield from (
            {"drift": drift} | point for point in _curve(after, edges, "drift_accuracy", "since_drift")
        )


def probed_points(result: Result) -> Iterator[Measurement]:
    for metric, points in result.items():
        for row, x0, x1, value in points:
            yield {"row": int(row), "x0": x0, "x1": x1, "metric": metric, "value": value}


MEASURES: dict[str, Callable[[Pass], Iterable[Measurement]]] = {
    measure.__name__: measure
    for measure in (scores, timing, growth, windows, cold_start, near_drift, recovery)
}
