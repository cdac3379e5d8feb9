"""Many rows at once give what the same rows give one by one."""

import copy
import itertools

import numpy as np
import pytest
from test_host import interrupt_at

from tfmcache import StreamPool
from tfmcache.serving.pool import RowsRefused


def table(count):
    """A column, a category, a text and classes arrive on the way."""
    random, rows, labels = np.random.default_rng(0), [], []
    for row, (a, b) in enumerate(random.normal(size=(count, 2)).tolist()):
        rows.append({"a": a, "id": f"k{row % 50}"} | ({"b": b, "note": f"is {a > 0}"} if row > 40 else {}))
        labels.append(int(a > 0) if row < 60 or b < 1 else 2)
    return rows, labels


def opened(*arguments):
    pool = StreamPool(*arguments)
    pool.open("loop"), pool.open("many")
    return pool


def assert_alike(pool, rows):
    expected = [pool.predict(["loop"], [row])[0] for row in rows]
    for found, answer in zip(pool.predict_many("many", rows), expected, strict=True):
        assert found == pytest.approx(answer, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("default", 2900), ("window-only", 700), ("nanotabpfn", 200), ("nanotabicl", 200), ("sinks", 200)],
)
def test_a_warm_start_and_test_then_train_batches_match_the_loop(tiny_checkpoint, kind, count):
    options = {"mask": kind, "late_records": True} if kind == "sinks" else {"model": kind}
    pool = opened(kind if kind in ("default", "window-only") else tiny_checkpoint(**options))
    rows, labels = table(count + 120)
    # The first batch was never asked about, the second is in part, and the third is whole.
    for start, stop, asked in [(0, count, 32), (count, count + 50, 35), (count + 50, count + 85, 35)]:
        pool.learn(["loop"] * (stop - start), rows[start:stop], labels[start:stop])
        pool.learn_many("many", rows[start:stop], labels[start:stop])
        assert_alike(pool, rows[stop : stop + asked])
    (loop, header), (many, other) = pool.contents("loop"), pool.contents("many")
    assert header == other and loop["lateness.delays"].equal(many["lateness.delays"])
    for name in (name for name in loop if name.startswith("memory.weights")):
        assert loop[name].equal(many[name])


def test_bad_rows_and_a_value_that_raises_cost_what_they_cost_the_loop():
    class Broken:
        def __str__(self):
            raise ZeroDivisionError

    pool, (rows, labels) = opened("default", 16), table(40)
    rows[3], rows[5], labels[5] = "text", {"never": 1.0}, None
    for learn in (
        lambda *given: pool.learn(["loop"] * 40, *given),
        lambda *given: pool.learn_many("many", *given),
    ):
        with pytest.raises(RowsRefused) as refused:
            learn(rows, labels)
        assert list(refused.value.errors) == [3, 5]
        with pytest.raises(ZeroDivisionError):
            learn([rows[0]] * 2 + [{"a": Broken()}] * 38, [0] * 40)
    assert pool["many"].cache.written == 40 and pool.contents("loop").header == pool.contents("many").header
    assert_alike(pool, rows[6:])


def test_an_interrupt_leaves_all_of_a_chunk_or_none(tiny_checkpoint):
    def state(pool):
        tensors, header = pool.contents("many")
        return header, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}

    start, (rows, labels) = opened(tiny_checkpoint("nanotabpfn")), table(66)
    start.learn_many("many", rows[:32], labels[:32])
    (whole := copy.copy(start)).learn_many("many", rows[32:], labels[32:])
    expected, reached = {32: state(start), 66: state(whole)}, set()
    for line in itertools.count(0, 37):
        pool = copy.copy(start)
        try:
            with interrupt_at(line):
                pool.learn_many("many", rows[32:], labels[32:])
            break
        except KeyboardInterrupt:
            reached.add(written := pool["many"].cache.written)
            assert state(pool) == expected[written]
    assert reached == {32, 66}
