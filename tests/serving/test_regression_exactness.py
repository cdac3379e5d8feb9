"""A regressor's live step, pool, chunks and replay are one computation."""

import pickle

import numpy as np
import pytest

from tfmcache import StreamPool
from tfmcache.serving import chunks
from tfmcache.serving.replay import Replay
from tfmcache.serving.stream import CachedStream

OFFSET = 1e9  # which float32 would not resolve


def numbers(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4))
    y = OFFSET + x[:, 0] * x[:, 1] + x[:, 2] + 0.2 * x[:, 3] + np.arange(rows) / 100
    x[::7, 1] = np.nan
    return x[:, :3], y


def as_dicts(x):
    return [dict(enumerate(row)) for row in x.tolist()]


def assert_same(found, expected):
    """Up to a thousandth of the target's spread, or of a wider forecast's."""
    unit = np.fmax(np.ptp(np.asarray(expected), axis=1, keepdims=True), 1)
    np.testing.assert_allclose(
        np.subtract(found, OFFSET) / unit, np.subtract(expected, OFFSET) / unit, 0, 1e-3
    )


@pytest.mark.parametrize(
    ("budget", "delay", "fast"),
    [(40, 0, False), (40, 0, True), (40, 45, True), (None, 0, True), (None, 3, True)],
)
def test_the_replay_gives_what_the_step_gives(budget, delay, fast):
    x, y = numbers(400 if fast else 130)
    y[:2], y[200::9] = np.nan, np.nan
    replay, stream, newest = (
        Replay("regressor", budget, delay),
        CachedStream("regressor", budget, fast=fast),
        -1,
    )
    replayed = np.concatenate([replay.feed(x[at : at + 77], y[at : at + 77]) for at in range(0, len(y), 77)])
    live = np.full_like(replayed, np.nan)
    for row in range(len(y)):
        if len(answer := stream.predict(x[row], row - newest - 1)):
            live[row] = answer
        if row >= delay and not np.isnan(y[row - delay]):
            newest = row - delay
            stream.learn(x[newest], y[newest])
    assert np.isnan(live[: 3 + delay]).all() and live[3 + delay :, 0].std() > 0.3
    assert_same(replayed, live)
    assert stream.runtime == ("onnxruntime" if fast else "torch")


@pytest.mark.parametrize("delay", [0, 5])
def test_each_stream_of_a_pool_gets_its_replay(delay):
    pool, names = StreamPool("regressor", 40), range(9)
    data = [numbers(70, seed) for seed in names]
    rows, answers = [as_dicts(x) for x, _ in data], []
    for name in names:
        pool.open(name)
    for turn in range(70):
        answers.append(pool.predict(names, [own[turn] for own in rows], [min(turn, delay)] * 9))
        if turn >= delay:
            pool.learn(names, [own[turn - delay] for own in rows], [y[turn - delay] for _, y in data])
    assert answers[delay] == [None] * 9
    for name in (0, 7, 8):
        replayed = Replay("regressor", 40, delay).feed(*data[name])
        assert_same([turn[name].values for turn in answers[delay + 1 :]], replayed[delay + 1 :])


@pytest.mark.parametrize(("budget", "count"), [(100, 300), (None, 2900)])
def test_a_warm_start_and_test_then_train_batches_match_the_loop(budget, count):
    pool, (x, y) = StreamPool("regressor", budget), numbers(count + 120)
    pool.open("loop"), pool.open("many")
    rows = as_dicts(x)
    for start, stop, asked in [(0, count, 32), (count, count + 50, 35), (count + 50, count + 85, 35)]:
        pool.learn(["loop"] * (stop - start), rows[start:stop], y[start:stop])
        pool.learn_many("many", rows[start:stop], y[start:stop])
        queries = rows[stop : stop + asked]
        expected = [pool.predict(["loop"], [row])[0].values for row in queries]
        assert_same([forecast.values for forecast in pool.predict_many("many", queries)], expected)


def test_a_forecast_ignores_its_own_target_and_later_rows():
    x, y = numbers(200)
    reference = Replay("regressor").feed(x, y)
    x[151:], y[150:] = 1e6, -y[150:]
    changed = Replay("regressor").feed(x, y)
    np.testing.assert_array_equal(changed[:151], reference[:151])
    assert (changed[151:] != reference[151:]).any()


@pytest.mark.parametrize("checkpoint", ["default", "regressor"])
def test_a_chunk_leaves_the_live_state_alone_until_it_is_stored(checkpoint):
    pool, (x, y) = StreamPool(checkpoint, 40), numbers(120)
    pool.open("a")
    pool.learn_many("a", as_dicts(x[:70]), (y[:70] > OFFSET).tolist())
    before = pickle.dumps(pool)
    chunks.learn(pool.banks, [pool._example(pool["a"], row, True) for row in as_dicts(x[70:])])
    assert pickle.dumps(pool) == before
