"""The timed test-then-train loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner, Replayer, Task


class Trace(TypedDict):
    """All that a pass leaves behind; every score and curve is computed from it."""

    y: np.ndarray  # (rows,)
    probabilities: np.ndarray  # (rows, classes); all zero where the learner had no answer
    seconds: np.ndarray  # (rows,) wall clock to predict and learn, shared equally within a call
    cpu_seconds: np.ndarray  # () of the whole process, which other load on the machine inflates far less


def task_of(stream: Stream, delay: int = 0, seed: int = 1) -> Task:
    return Task(stream.x.shape[1], int(stream.y.max()) + 1, stream.nominal, delay, seed)


def _calls(learner: Learner | Replayer, stream: Stream, delay: int, queries: int) -> Iterator[Any]:
    """The answers of each call. What the loop can prepare is prepared here, before the clocks start."""
    if isinstance(learner, Replayer):
        if queries > 1 or stream.arrivals is not None:
            raise InputError("a replay takes one query per label, at a fixed delay; use its row-by-row form")
        return learner.replay(stream)
    rows: Any = [x for x, _ in stream.rows()] if learner.reads_raw_values else stream.x
    labels = stream.y.tolist()
    arrivals = delay + (np.arange(1, len(labels) + 1) if stream.arrivals is None else stream.arrivals)
    waiting = sorted(zip(arrivals.tolist(), range(len(labels)), strict=True), reverse=True)

    def call(start: int) -> Sequence[np.ndarray]:
        answers = learner.predict_many(rows[start : start + queries])
        while waiting and waiting[-1][0] <= start + len(answers):
            row = waiting.pop()[1]
            learner.learn(rows[row], labels[row])
        return answers

    return map(call, range(0, len(labels), queries))


def prequential(
    learner: Learner | Replayer,
    stream: Stream,
    delay: int = 0,
    queries: int = 1,
    watch: Callable[[int], object] | None = None,
) -> Trace:
    """Predict `queries` rows per call, then learn the rows whose labels have arrived.

    Row t is answered from the labels of the rows before t - delay. `watch` is told the rows done so far.
    """
    calls, rows = _calls(learner, stream, delay, queries), len(stream.y)
    # Written now, so that their pages do not pass for the learner's growth.
    probabilities, seconds = np.full((rows, stream.y.max() + 1), 0, np.float32), np.full(rows, 0.0)
    done, cpu_start = 0, time.process_time()
    with tqdm(total=rows, unit="row", leave=False, disable=None) as progress:
        while done < rows:
            start = time.perf_counter()
            answers = next(calls)
            seconds[done : done + len(answers)] = (time.perf_counter() - start) / len(answers)
            for row, answer in enumerate(answers, done):
                if (more := len(answer) - probabilities.shape[1]) > 0:  # classes learned before this stream
                    probabilities = np.pad(probabilities, [(0, 0), (0, more)])
                probabilities[row, : len(answer)] = answer
            done += len(answers)
            progress.update(len(answers))
            if watch:
                watch(done)
    cpu_seconds = np.array(time.process_time() - cpu_start)
    return Trace(y=stream.y, probabilities=probabilities, seconds=seconds, cpu_seconds=cpu_seconds)
