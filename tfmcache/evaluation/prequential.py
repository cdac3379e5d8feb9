"""The ways to take a learner over a stream: the timed test-then-train loop, weighed or not, and probes."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from typing import Any

import numpy as np
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner, Replayer, Task
from tfmcache.evaluation.learners.registry import LearnerSpec

WINDOW = 1000  # rows before the first weighing, and between two points of a curve
LATTICE_SIDE = 32
SHOWN_ROWS = 100  # the newest labelled rows, drawn over a boundary

# All that a pass leaves behind; every score and curve is computed from it:
# y: (rows,)
# probabilities: (rows, classes), all zero for no answer; or forecasts: (rows, 3), NaN for what is not given
# seconds: (rows,) wall clock to predict and learn, shared equally within a call
# cpu_seconds: () of the whole process, which other load on the machine inflates far less
Trace = dict[str, np.ndarray]


def task_of(stream: Stream, delay: int = 0, seed: int = 1) -> Task:
    classes = 0 if stream.regresses else int(stream.y.max()) + 1
    return Task(stream.x.shape[1], classes, stream.nominal, delay, seed)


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
    given = np.full((rows, 3), np.nan) if stream.regresses else np.full((rows, stream.y.max() + 1), 0, "f4")
    seconds = np.full(rows, 0.0)
    done, cpu_start = 0, time.process_time()
    with tqdm(total=rows, unit="row", leave=False, disable=None) as progress:
        while done < rows:
            start = time.perf_counter()
            answers = next(calls)
            seconds[done : done + len(answers)] = (time.perf_counter() - start) / len(answers)
            for row, answer in enumerate(answers, done):
                if (more := len(answer) - given.shape[1]) > 0:  # classes learned before this stream
                    given = np.pad(given, [(0, 0), (0, more)])
                given[row, : len(answer)] = answer
            done += len(answers)
            progress.update(len(answers))
            if watch:
                watch(done)
    cpu_seconds = np.array(time.process_time() - cpu_start)
    kind = "forecasts" if stream.regresses else "probabilities"
    return {"y": stream.y, kind: given, "seconds": seconds, "cpu_seconds": cpu_seconds}


def weigh(spec: LearnerSpec, task: Task, stream: Stream, queries: int) -> Trace:
    """Also notes the memory held. In a new process, since memory that other cells freed would hide growth."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_weighed, spec, task, stream, queries).result()


def _weighed(spec: LearnerSpec, task: Task, stream: Stream, queries: int) -> Trace:
    resident: list[tuple[int, int]] = []  # rows done and bytes, after the first window and at the end

    def watch(done: int) -> None:
        if done == len(stream.y) or (done >= WINDOW and not resident):
            resident.append((done, _held_bytes()))

    trace = prequential(spec.build(task), stream, task.delay, queries, watch)
    return {**trace, "resident": np.array(resident)}


def _held_bytes() -> int:
    """Resident memory, or for a Java learner its live heap: Java leaves gigabytes of garbage resident."""
    import psutil

    if (jpype := sys.modules.get("jpype")) and jpype.isJVMStarted():
        (java := jpype.JClass("java.lang.Runtime").getRuntime()).gc()
        return int(java.totalMemory() - java.freeMemory())
    return psutil.Process().memory_info().rss


def probe(spec: LearnerSpec, task: Task, stream: Stream, rows: Sequence[int]) -> Trace:
    """Teach up to each of `rows`, then ask about a lattice whose other columns sit at their median."""
    if not isinstance(learner := spec.build(task), Learner):
        raise InputError("a replayed learner cannot be probed; use its row-by-row form")
    if stream.x.shape[1] < 2 or max(rows) > len(stream.y):
        raise InputError(f"probes need two columns and {max(rows)} rows; {stream.name} is {stream.x.shape}")
    ticks = np.linspace(np.nanmin(stream.x[:, :2], 0), np.nanmax(stream.x[:, :2], 0), LATTICE_SIDE)
    lattice = np.tile(np.nanmedian(stream.x, 0), (LATTICE_SIDE**2, 1))
    lattice[:, :2] = np.stack(np.meshgrid(*ticks.T), axis=-1).reshape(-1, 2)
    probability, label = [], []  # of (row, x0, x1, value)
    for start, stop in pairwise([0, *sorted(rows)]):
        for row in range(start, stop):
            learner.predict(stream.x[row])  # some learners keep a record of their answers
            learner.learn(stream.x[row], int(stream.y[row]))
        answers = learner.predict_many(lattice)
        probability += [(stop, *x[:2], answer[1:2].sum()) for x, answer in zip(lattice, answers, strict=True)]
        label += [(stop, *stream.x[row, :2], stream.y[row] == 1) for row in range(stop)[-SHOWN_ROWS:]]
    return {"probability": np.array(probability), "label": np.array(label)}
