"""The three ways in which a study's cell takes a learner over a stream."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import numpy as np

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.grid import Result
from tfmcache.evaluation.learners import Learner, Task
from tfmcache.evaluation.learners.registry import LearnerSpec
from tfmcache.evaluation.prequential import prequential
from tfmcache.evaluation.studies.measures import WINDOW

LATTICE_SIDE = 32
SHOWN_ROWS = 100  # the newest labelled rows, drawn over a boundary


def serve(spec: LearnerSpec, task: Task, stream: Stream, queries: int) -> Result:
    return prequential(spec.build(task), stream, task.delay, queries)


def weigh(spec: LearnerSpec, task: Task, stream: Stream, queries: int) -> Result:
    """Also notes resident memory. In a new process, since memory that other cells freed would hide growth."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_weighed, spec, task, stream, queries).result()


def _weighed(spec: LearnerSpec, task: Task, stream: Stream, queries: int) -> Result:
    import psutil

    resident = [(0, 0)]  # rows done and bytes, once in each window

    def watch(done: int) -> None:
        if done // WINDOW > resident[-1][0] // WINDOW:
            resident.append((done, psutil.Process().memory_info().rss))

    trace = prequential(spec.build(task), stream, task.delay, queries, watch)
    return {**trace, "resident": np.array(resident)[1:]}


def probe(spec: LearnerSpec, task: Task, stream: Stream, rows: Sequence[int]) -> Result:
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
