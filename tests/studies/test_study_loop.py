"""The prequential loop and what is measured from its trace."""

from dataclasses import replace

import numpy as np
import pytest

from tfmcache.errors import InputError
from tfmcache.evaluation import measures
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner, Replayer
from tfmcache.evaluation.learners.simple import Majority, NoChange
from tfmcache.evaluation.prequential import prequential, task_of


def numbered(rows):
    """A row's only feature is its position."""
    return Stream(
        "numbered", np.arange(rows, dtype=float)[:, None], np.random.default_rng(0).integers(3, size=rows)
    )


class Witness(Learner):
    def __init__(self):
        self.learned, self.known_when_asked = [], []

    def predict(self, x):
        self.known_when_asked.append(len(self.learned))
        return np.zeros(0)

    def learn(self, x, y):
        self.learned.append((int(x[0]), y))


class Echo(Replayer):
    def replay(self, stream):
        return iter(np.array_split(np.eye(4)[stream.y], 3))


@pytest.mark.parametrize(("delay", "queries"), [(0, 1), (3, 1), (0, 4), (6, 4), (50, 1)])
def test_a_row_is_answered_only_from_labels_that_have_arrived(delay, queries):
    stream, witness = numbered(22), Witness()
    prequential(witness, stream, delay, queries)
    assert witness.known_when_asked == [max(row // queries * queries - delay, 0) for row in range(22)]
    assert witness.learned == list(enumerate(stream.y))[: max(22 - delay, 0)]


def test_labels_may_overtake_each_other():
    stream, witness = replace(numbered(5), arrivals=np.array([4, 2, 9, 4, 5])), Witness()
    prequential(witness, stream)
    assert witness.known_when_asked == [0, 0, 1, 1, 3]
    assert [row for row, _ in witness.learned] == [1, 0, 3, 4]
    with pytest.raises(InputError, match="row-by-row"):
        prequential(Echo(), stream)


def test_a_replayer_answers_every_row_in_order():
    stream = numbered(50)
    assert (prequential(Echo(), stream)["probabilities"].argmax(1) == stream.y).all()
    with pytest.raises(InputError, match="row-by-row"):
        prequential(Echo(), stream, queries=2)


@pytest.mark.parametrize("delay", [0, 7])
@pytest.mark.parametrize(("learner", "baseline"), [(NoChange, "no_change"), (Majority, "majority")])
def test_the_loop_and_the_scorecard_agree_on_the_baselines(learner, baseline, delay):
    stream = numbered(600)
    trace = prequential(learner(task_of(stream)), stream, delay)
    scores = {row["metric"]: row["value"] for row in measures.scores(measures.Pass(trace, delay=delay))}
    assert scores["accuracy"] == scores[baseline]
    assert scores["scored"] == 500 - delay


def pass_with(hits, **settings):
    trace = {"y": np.ones(len(hits), int), "probabilities": np.eye(2)[np.asarray(hits, int)]}
    return measures.Pass(trace, **settings)


def test_recovery_counts_rows_to_the_end_of_the_first_good_window():
    hits = np.ones(4000)
    hits[1500:1800] = hits[3000:] = 0
    found = measures.recovery(pass_with(hits, drifts=(1500, 3000)))
    rows = {row["drift"]: row["value"] for row in found if row["metric"] == "recovery_rows"}
    assert rows == {1500: 300 + 90, 3000: np.inf}


def test_curves_cover_whole_windows():
    run = pass_with(np.arange(2500) >= 550)
    assert [(row["row"], row["value"]) for row in measures.windows(run)] == [(1000, 0.5), (2000, 1.0)]
    assert [row["value"] for row in measures.cold_start(run)] == [0, 0, 0, 0, 0, 0, 0.9]


def test_times_leave_out_the_warm_up():
    trace = {"y": np.zeros(200), "seconds": np.repeat([1.0, 0.002], 100), "cpu_seconds": np.array(1.0)}
    times = {row["metric"]: row["value"] for row in measures.timing(measures.Pass(trace, queries=10))}
    assert times == pytest.approx(
        {
            "cpu_ms_per_row": 5,
            "ms_per_row": 2,
            "median_ms": 2,
            "p99_ms": 2,
            "call_ms": 20,
            "usd_per_million_rows": 0,
        }
    )
