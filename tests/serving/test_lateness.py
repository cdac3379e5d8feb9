import pickle

import numpy as np
import pytest

from tfmcache import StreamClassifier, StreamPool
from tfmcache.serving import lateness
from tfmcache.serving.lateness import Lateness, row_key


def example(row):
    return {"n": float(np.sin(row)), "id": f"k{row}"}, row // 7 % 2


def serve(model, rows, delay):
    answers = []
    for row in rows:
        answers.append(model.predict_proba_one(example(row)[0]))
        if row >= delay:
            model.learn_one(*example(row - delay))
    return answers


@pytest.mark.parametrize("delay", [0, 1, 12])
def test_the_delay_is_worked_out_and_a_stated_one_honoured(delay):
    unaided, told, wrong = (StreamClassifier(budget=16, delay=given) for given in (None, delay, delay + 5))
    # Long enough for the records of the first, unaided answers to leave the window.
    found, expected, other = (serve(model, range(72), delay)[-10:] for model in (unaided, told, wrong))
    assert found == expected != other
    row, gap = {"n": 0}, delay + 5
    assert (
        unaided.predict_proba_one(row, gap) == told.predict_proba_one(row, gap) != told.predict_proba_one(row)
    )
    assert wrong.predict_proba_one(row) == wrong.predict_proba_one(row, gap)


def test_what_ifs_saving_and_pickling_change_no_later_result(tiny_checkpoint, tmp_path):
    model, twin = (StreamClassifier(tiny_checkpoint(late_records=True)) for _ in range(2))
    for row in range(25):
        twin.predict_one({"n": 2e5 + row})
        twin.predict_one(example(row + 1)[0])  # a look ahead, before the row's own prediction
        twin.predict_proba_one(example(row)[0], gap=500)
        assert serve(model, [row], 5) == serve(twin, [row], 5)
    twin.save(tmp_path / "stream")
    resumed = StreamClassifier.load(tmp_path / "stream"), pickle.loads(pickle.dumps(twin))
    expected = serve(model, range(25, 35), 5)
    assert all(serve(other, range(25, 35), 5) == expected for other in resumed)


def test_a_prediction_that_is_not_kept_leaves_no_trace():
    pool = StreamPool(budget=8)
    pool.open("a")
    pool.learn(["a"], [{"x": 1}], ["p"])
    before = pool.contents("a").tensors["lateness.waiting"].tolist()
    pool.predict(["a"], [{"x": 2}], keep=[False])
    assert pool.contents("a").tensors["lateness.waiting"].tolist() == before


def label(tracker, key, written):
    own, outcome = tracker.match(key, written)
    tracker.settle(key, outcome)
    return own


def test_irregular_delays_give_a_typical_one_which_follows_a_change():
    tracker, written = Lateness(), 0
    arrivals = np.arange(400) + np.random.default_rng(0).integers(20, 60, 400)
    for row in range(400):
        tracker.note(row, written, None, None)
        for key in np.flatnonzero(arrivals == row):
            label(tracker, key, written)
            written += 1
    assert 30 < tracker.delay < 50
    for row in range(400, 408):
        tracker.note(row, written + row, None, None)
        label(tracker, row, written + row)
    assert tracker.delay == 0


@pytest.mark.parametrize("delay", [0, 7, 100])
@pytest.mark.parametrize("change", [0.5, 0.05])
def test_a_steady_delay_is_found_among_rows_that_keep_recurring(delay, change):
    keys = (np.random.default_rng(0).random(900) < change).cumsum() % 3
    tracker, found = Lateness(), []
    for row, key in enumerate(keys.tolist()):
        tracker.note(key, max(row - delay, 0), None, None)
        if row >= delay:
            label(tracker, int(keys[row - delay]), row - delay)
        if row % 100 == 0:
            tracker = Lateness.from_arrays(**tracker.arrays())
        found.append(tracker.delay)
    assert set(found[500:]) == {delay} and tracker.count <= 3 * (delay > 0)


def test_memory_is_bounded_and_a_flood_of_queries_displaces_only_its_own():
    tracker, records = Lateness(), np.zeros((9, 77), np.float32)
    for row in range(100):
        tracker.note(row, row, None, records)
    for query in range(100, 30_000):
        tracker.note(query, 100, None, records)
    assert len(tracker.waiting) == tracker.count <= lateness.MAX_WAITING
    assert sum(p.records is not None for (p,) in tracker.waiting.values()) * records.nbytes <= 16 << 20
    assert all(label(tracker, key, 100).records is records for key in [*range(101), 29_999])


def test_equal_rows_have_one_key():
    key = row_key({"a": 1.0, "b": "x", 3: None})
    assert (
        key
        == row_key({3: float("nan"), "b": "x", "a": np.int64(1)})
        != row_key({"a": 1.0, "b": "y", 3: None})
    )
