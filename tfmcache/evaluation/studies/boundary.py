"""Decision boundaries over a stream's first two columns."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.grid import Measurement, Result
from tfmcache.evaluation.learners import Learner, Replayer

RESOLUTION = 32
SHOWN_ROWS = 100


def probe(learner: Learner | Replayer, stream: Stream, rows: Sequence[int]) -> Result:
    """Teach up to each of `rows`, then ask about a lattice whose other columns sit at their median."""
    if not isinstance(learner, Learner):
        raise InputError("a replayed learner cannot be probed; use its row-by-row form")
    if stream.x.shape[1] < 2 or max(rows) > len(stream.y):
        raise InputError(
            f"probing needs two columns and {max(rows)} rows, but {stream.name} is {stream.x.shape}"
        )
    ticks = np.linspace(np.nanmin(stream.x[:, :2], 0), np.nanmax(stream.x[:, :2], 0), RESOLUTION)
    lattice = np.tile(np.nanmedian(stream.x, 0), (RESOLUTION**2, 1))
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


def probe_points(result: Result) -> Iterator[Measurement]:
    for metric, points in result.items():
        for row, x0, x1, value in points:
            yield {"row": int(row), "x0": x0, "x1": x1, "metric": metric, "value": value}
