"""Serves one checkpoint row by row, from its cache and by re-encoding, both with a full memory."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.bench.peak_memory import METHODS, cached_replica, peak_mb
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.metrics import Scorecard
from tfmcache.hardware import describe_hardware
from tfmcache.limits import MAX_BUDGET
from tfmcache.models.checkpoint import Source
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.setup import Setup, check_count
from tfmcache.serving.stream import CachedStream
from tfmcache.streams.files import load_arrays

LADDER = (128, 250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000)
CACHED_TIMED_ROWS = 512  # at least: the cache is cheap, and its mean and p99 should span several refreshes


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


def _timed(serve: Callable[[int], np.ndarray], rows: range) -> tuple[list[np.ndarray], dict[str, Any]]:
    """Answers come back to the host, so each call has waited for its device."""
    answers, seconds, cpu_start = [], [], time.process_time()
    for row in rows:
        start = time.perf_counter()
        answers.append(serve(row))
        seconds.append(time.perf_counter() - start)
    median, p99 = 1000 * np.percentile(seconds, [50, 99])
    return answers, {
        "ms_per_row": float(median),
        "p99_ms": float(p99),
        "mean_ms": 1000 * float(np.mean(seconds)),
        "cpu_ms_per_row": 1000 * (time.process_time() - cpu_start) / len(rows),
        "timed": len(rows),
    }


class Bench:
    """Every path and budget is scored on the same `rows` rows, which follow the first `start`."""

    def __init__(self, checkpoint: Source, device: str | None, stream: Stream, start: int, rows: int) -> None:
        self.setup = Setup.load(checkpoint, None, device)
        self.source, self.stream = (checkpoint, str(self.setup.device)), stream
        self.scored = range(start, start + rows)
        if len(stream.y) < self.scored.stop:
            raise InputError(
                f"{stream.name} has {len(stream.y):,} labelled rows, but filling the memory takes {start:,} "
                f"and scoring {rows:,} more: ask for smaller budgets or fewer rows"
            )
        self.classes = int(stream.y.max()) + 1
        self.setup.shape(stream.x.shape[1], self.classes)  # refuses a stream that the model cannot hold

    def run(self, budgets: Sequence[int], laps: int = 0) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        if max(budgets) > self.scored.start:
            raise InputError(f"a budget of {max(budgets):,} is not full by row {self.scored.start:,}")
        results = []
        for budget in tqdm(budgets, unit="budget", leave=False, disable=None):
            paths = {"cached": self.cached(budget), "reencode": self.reencoded(budget)}
            first, second = ([answer.argmax() for answer in answers] for answers, _ in paths.values())
            agreement = {"agreement": float(np.equal(first, second).mean())}
            for path, (answers, cost) in paths.items():
                results.append({"path": path, "budget": budget} | cost | self._scores(answers) | agreement)
        config = self.setup.model.config
        return {
            "results": results,
            "along_stream": self.along_stream(max(budgets), laps),
            "checkpoint": self.setup.checkpoint.name,
            "model": {"family": config.model, "mask": config.mask, "window": config.window},
            "stream": {
                "name": self.stream.name,
                "columns": self.stream.x.shape[1],
                "start": self.scored.start,
            },
            "peak_mb_method": METHODS[self.setup.device.type],
            "hardware": describe_hardware(self.setup.device),
        }

    def cached(self, budget: int) -> tuple[list[np.ndarray], dict[str, Any]]:
        cache, start = self._filled(budget, self.scored.start), self.scored.start
        timed = range(start, start + max(len(self.scored), CACHED_TIMED_ROWS))
        answers, cost = _timed(partial(self._serve, cache), timed)
        replica = cached_replica(cache, *self._row(0))
        del cache  # on a GPU it would count beside its replica
        return answers[: len(self.scored)], cost | {"peak_mb": self._peak_mb(replica)}

    def reencoded(self, budget: int) -> tuple[list[np.ndarray], dict[str, Any]]:
        x, y = self.stream.x, self.stream.y

        def serve(row: int, classifier: InContextClassifier) -> np.ndarray:
            classifier.fit(x[row - budget : row], y[row - budget : row])
            answer = np.zeros(self.classes)
            answer[classifier.classes_] = classifier.predict_proba(x[row : row + 1])[0]
            return answer

        # Measured first, so that it also warms the path up.
        peak = self._peak_mb(lambda: serve(self.scored.start, InContextClassifier(*self.source)))
        answers, cost = _timed(partial(serve, classifier=InContextClassifier(*self.source)), self.scored)
        return answers, cost | {"peak_mb": peak}

    def along_stream(self, budget: int, laps: int) -> list[dict[str, Any]]:
        """The cache's cost in each of `laps` further turns of its full ring."""
        if not laps:
            return []
        capacity = Setup.load(self.source[0], budget, self.source[1]).capacity
        cache, costs, replicas = self._filled(budget, capacity), [], []
        for _ in range(laps):
            rows = range(cache.cache.written, cache.cache.written + max(capacity, CACHED_TIMED_ROWS))
            costs.append({"row": rows.stop, "budget": budget} | _timed(partial(self._serve, cache), rows)[1])
            replicas.append(cached_replica(cache, *self._row(0)))
        del cache
        return [cost | {"peak_mb": self._peak_mb(work)} for cost, work in zip(costs, replicas, strict=True)]

    def _row(self, row: int) -> tuple[np.ndarray, int]:
        """Rows that are timed but not scored may lie past the stream's end; it then starts over."""
        row %= len(self.stream.y)
        return self.stream.x[row], int(self.stream.y[row])

    def _serve(self, cache: CachedStream, row: int) -> np.ndarray:
        x, y = self._row(row)
        answer = cache.predict(x)
        cache.learn(x, y)
        return answer

    def _filled(self, budget: int, rows: int) -> CachedStream:
        cache = CachedStream(self.source[0], budget, self.source[1])
        for row in range(rows):
            self._serve(cache, row)
        return cache

    def _peak_mb(self, work: Callable[[], object]) -> float:
        return peak_mb(work, self.setup.model, self.setup.device)

    def _scores(self, answers: list[np.ndarray]) -> dict[str, Any]:
        probabilities = np.zeros((self.scored.stop, self.classes))
        for row, answer in zip(self.scored, answers, strict=True):
            probabilities[row, : len(answer)] = answer
        scorecard = Scorecard(warmup=self.scored.start)
        scorecard.update(self.stream.y[: self.scored.stop], probabilities)
        scores = scorecard.summary()
        return {name: scores[name] for name in ("accuracy", "kappa_t", "no_change", "scored")}
