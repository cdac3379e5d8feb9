"""The test-then-train loop."""

import time
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner, Replayer, Task

REPLAY_ROWS = 2048  # rows per call to a replayer


class Trace(TypedDict):
    """All that a pass leaves behind; every score and curve is computed from it."""

    y: np.ndarray  # (rows,)
    probabilities: np.ndarray  # (rows, classes); all zero where the learner had no answer
    seconds: np.ndarray  # (rows,) wall clock to predict and learn, shared equally within a call
    cpu_seconds: np.ndarray  # () of the whole process, which other load on the machine inflates far less


def task_of(stream: Stream, delay: int = 0, seed: int = 1) -> Task:
    return Task(stream.x.shape[1], int(stream.y.max()) + 1, stream.nominal, delay, seed)


def _answers(learner: Learner, stream: Stream, delay: int, queries: int) -> Iterator[Sequence[np.ndarray]]:
    """Row t is answered from the labels of the rows before t - delay."""
    labels = stream.y.tolist()
    for start in range(0, len(labels), queries):
        answers = learner.predict_many(stream.x[start : start + queries])
        for row in range(max(start - delay, 0), start + len(answers) - delay):
            learner.learn(stream.x[row], labels[row])
        yield answers


def _replayed(replayer: Replayer, stream: Stream) -> Iterator[Sequence[np.ndarray]]:
    for start in range(0, len(stream.y), REPLAY_ROWS):
        rows = slice(start, start + REPLAY_ROWS)
        yield list(replayer.feed(stream.x[rows], stream.y[rows]))


def prequential(learner: Learner | Replayer, stream: Stream, delay: int = 0, queries: int = 1) -> Trace:
    """Predict `queries` rows per call, then learn the rows whose labels have arrived."""
    if isinstance(learner, Replayer) and queries > 1:
        raise InputError("a replayed learner takes one query per label; use its row-by-row form")
    calls = (
        _replayed(learner, stream)
        if isinstance(learner, Replayer)
        else _answers(learner, stream, delay, queries)
    )
    rows = len(stream.y)
    probabilities = np.zeros((rows, stream.y.max() + 1), dtype=np.float32)
    seconds = np.zeros(rows)
    done, cpu_start = 0, time.process_time()
    with tqdm(total=rows, unit="row", leave=False, disable=None) as progress:
        while done < rows:
            start = time.perf_counter()
            answers = next(calls)
            seconds[done : done + len(answers)] = (time.perf_counter() - start) / len(answers)
            for row, answer in enumerate(answers, done):
                probabilities[row, : len(answer)] = answer
            done += len(answers)
            progress.update(len(answers))
    cpu_seconds = np.array(time.process_time() - cpu_start)
    return Trace(y=stream.y, probabilities=probabilities, seconds=seconds, cpu_seconds=cpu_seconds)
