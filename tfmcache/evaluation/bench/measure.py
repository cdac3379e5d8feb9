"""Serves one checkpoint row by row with a full memory: by re-encoding, and from its cache in two runtimes."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.bench.learners import PEAK_MEMORY, Cached, Reencoded
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner
from tfmcache.evaluation.metrics import score
from tfmcache.evaluation.prequential import Trace, prequential
from tfmcache.limits import MAX_BUDGET
from tfmcache.models.checkpoint import Source
from tfmcache.models.schedule import REFRESH_PERIOD, next_refresh
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import Setup, check_count
from tfmcache.streams.files import load_arrays
from tfmcache.tracking import describe_hardware

LADDER = (128, 250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000)
CACHED_PATHS = {"cached_eager": False, "cached": True}  # whether each takes the fast runtime
Z = 1.96  # for 95% intervals, which take the rows as independent

Figures = dict[str, Any]


def parse_budgets(text: str) -> list[int]:
    """A comma list, or a range, which takes its ends and the paper's budgets between them.

    >>> parse_budgets("128..2000"), parse_budgets("64,32")
    ([128, 250, 500, 1000, 2000], [32, 64])
    """
    try:
        if ".." in text:
            low, high = map(int, text.split(".."))
            budgets = [low, high, *(step for step in LADDER if low < step < high)] if low <= high else []
        else:
            budgets = [int(part) for part in text.split(",")]
    except ValueError:
        budgets = []
    if not budgets:
        raise InputError(f"budgets are LOW..HIGH or a comma list, such as 128..2000 or 64,256; got {text!r}")
    return sorted({check_count("a budget", budget, 1, MAX_BUDGET) for budget in budgets})


def built_in_stream(rows: int) -> Stream:
    """Eight columns, like noaa; two classes on either side of a slowly turning plane, with label noise."""
    features, noise = np.random.default_rng(0).spawn(2)  # apart, so that a longer stream starts the same
    x, angle = features.normal(size=(rows, 8)), np.arange(rows) / 2000
    margin = x[:, 0] * np.cos(angle) + x[:, 1] * np.sin(angle) + x[:, 2] * x[:, 3] / 2
    return Stream("built-in", x, pd.factorize(margin + noise.normal(0, 0.2, rows) > 0)[0])


def file_stream(path: str, rows: int) -> Stream:
    """The labelled ones among the file's first rows, with room for those that lack a label."""
    x, y = load_arrays(path, limit=10 * rows)
    return Stream(Path(path).name, x[y >= 0][:rows], pd.factorize(y[y >= 0][:rows])[0])


def time_per_row(trace: Trace) -> Figures:
    """Answers come back to the host, so each row has waited for its device."""
    ms = 1000 * trace["seconds"]
    return {
        "ms_per_row": float(np.median(ms)),
        "p99_ms": float(np.percentile(ms, 99)),
        "mean_ms": float(ms.mean()),
        "cpu_ms_per_row": 1000 * float(trace["cpu_seconds"]) / len(ms),
        "timed": len(ms),
    }


def accuracy_interval(right: np.ndarray) -> tuple[float, float]:
    """Wilson's, which stays inside 0 to 1."""
    hits, rows = int(right.sum()), len(right)
    centre, margin = hits + Z**2 / 2, Z * math.sqrt(hits * (rows - hits) / rows + Z**2 / 4)
    return (centre - margin) / (rows + Z**2), (centre + margin) / (rows + Z**2)


def difference_interval(right: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Of one accuracy minus another on the same rows: Agresti and Min's, which has width even with no gap."""
    wins, losses, rows = int((right > other).sum()), int((right < other).sum()), len(right) + 2
    margin = Z * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / rows)
    return (wins - losses - margin) / rows, (wins - losses + margin) / rows


class Bench:
    """Every path and budget is scored on the same `rows` rows, which follow the first `start`."""

    def __init__(self, checkpoint: Source, device: str | None, stream: Stream, start: int, rows: int) -> None:
        self.setup = Setup.load(checkpoint, None, device)
        self.checkpoint, self.device, self.stream = checkpoint, str(self.setup.device), stream
        self.start, self.rows = start, rows
        if len(stream.y) < start + rows:
            raise InputError(
                f"{stream.name} has {len(stream.y):,} labelled rows, but filling the memory takes {start:,} "
                f"and scoring {rows:,} more: ask for smaller budgets or fewer rows"
            )
        self.setup.shape(stream.x.shape[1], int(stream.y.max()) + 1)  # refuses what the model cannot hold

    def run(self, budgets: Sequence[int], laps: int = 0) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        if max(budgets) > self.start:
            raise InputError(f"a budget of {max(budgets):,} is not full by row {self.start:,}")
        results = []
        for budget in tqdm(budgets, unit="budget", leave=False, disable=None):
            replay = self._replay(budget)
            paths = {"reencode": self._reencoded(budget)} | self._cached(replay, self.start, self.rows)
            for path, (answers, cost) in paths.items():
                results.append(
                    {"path": path, "budget": budget} | cost | self._scores(answers, paths["reencode"][0])
                )
        config = self.setup.model.config
        return {
            "results": results,
            "along_stream": self._along_stream(max(budgets), laps),
            "checkpoint": self.setup.checkpoint.name,
            "model": {"family": config.model, "mask": config.mask, "window": config.window},
            "stream": {"name": self.stream.name, "columns": self.stream.x.shape[1], "start": self.start},
            "peak_mb_method": PEAK_MEMORY,
            "hardware": describe_hardware(self.setup.device),
        }

    def _part(self, start: int, stop: int) -> Stream:
        """Rows that are timed but not scored may lie past the stream's end; it then starts over."""
        rows = np.arange(start, stop) % len(self.stream.y)
        return Stream(self.stream.name, self.stream.x[rows], self.stream.y[rows])

    def _replay(self, budget: int) -> Replay:
        model = self.setup.model
        held = budget if model.recalls else model.ring_rows(budget)
        return Replay(self.checkpoint, held, device=self.device)

    def _serve(self, path: Learner, start: int, stop: int) -> None:
        """Untimed."""
        rows = self._part(start, stop)
        for x, y in zip(rows.x, rows.y.tolist(), strict=True):
            path.predict(x)
            path.learn(x, y)

    def _reencoded(self, budget: int) -> tuple[np.ndarray, Figures]:
        memory, stop = self._part(self.start - budget, self.start), self.start + self.rows
        path = Reencoded(self.checkpoint, self.device, memory.x, memory.y)
        path.predict(memory.x[0])  # warms up
        trace = prequential(path, self._part(self.start, stop))
        peak = path.peak_mb(partial(self._serve, path, stop, stop + 1))
        cost = {"rows_held": budget, "runtime": path.runtime, "peak_mb": peak}
        return trace["probabilities"], cost | time_per_row(trace)

    def _cached(self, replay: Replay, start: int, rows: int) -> dict[str, tuple[np.ndarray, Figures]]:
        """Brings the replay up to just before row `start`, and serves each cached path from there."""
        filling = self._part(replay.rows, max(start - 2, 1))
        replay.feed(filling.x, filling.y)
        if start < REFRESH_PERIOD:  # too young a stream to have been traced, which must not be timed
            self._serve(Cached(replay, fast=True), replay.rows, REFRESH_PERIOD)
        paths = {}
        for name, fast in CACHED_PATHS.items():
            # The fast path is cheap enough to time over whole periods, which gives its mean their refreshes.
            stop = start + (math.ceil(rows / REFRESH_PERIOD) * REFRESH_PERIOD if fast else rows)
            path, costliest = Cached(replay, fast), next_refresh(stop) - 1
            self._serve(path, replay.rows, start)  # traces or captures the fast path
            trace = prequential(path, self._part(start, stop))
            self._serve(path, stop, costliest)
            peak = path.peak_mb(partial(self._serve, path, costliest, costliest + 1))
            cost = {"rows_held": replay.setup.budget, "runtime": path.runtime, "peak_mb": peak}
            paths[name] = trace["probabilities"][:rows], cost | time_per_row(trace)
        return paths

    def _along_stream(self, budget: int, laps: int) -> list[Figures]:
        """The cache's cost after each of `laps` further turns of its full ring."""
        replay = self._replay(budget)
        rows = [self.start + lap * replay.setup.budget for lap in range(1, laps + 1)]
        return [
            {"path": path, "budget": budget, "row": row} | cost
            for row in rows
            for path, (_, cost) in self._cached(replay, row, REFRESH_PERIOD).items()
        ]

    def _scores(self, answers: np.ndarray, reencoded: np.ndarray) -> Figures:
        y = self.stream.y[: self.start + self.rows]
        summary = score(y, np.pad(answers, ((self.start, 0), (0, 0))), warmup=self.start)
        scores = {name: summary[name] for name in ("accuracy", "kappa_t", "no_change", "scored")}
        ours, theirs, y = answers.argmax(1), reencoded.argmax(1), y[self.start :]
        scores["accuracy_low"], scores["accuracy_high"] = accuracy_interval(ours == y)
        scores["difference_low"], scores["difference_high"] = difference_interval(ours == y, theirs == y)
        return scores | {"agreement": float(np.mean(ours == theirs))}
