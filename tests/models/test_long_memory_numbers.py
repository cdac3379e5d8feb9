"""The long memory with a numeric target."""

import numpy as np
import pytest

from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.memory import EXPERTS, FACTS, LongMemory

EMPTY = LongMemory(LongMemoryConfig(), 4096, regresses=True)
ROWS = 1100


def curved(rows=ROWS):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3))
    return x, x[:, 0] + np.abs(x[:, 1]) + x[:, 0] * x[:, 2] + 0.1 * random.normal(size=rows)


def errors(x, y, memory=EMPTY):
    """Each expert's, by name."""
    recalled = memory.advance(x, None, y, 1)[1]
    assert recalled.dtype == np.float64 and recalled.shape == (len(y), len(EXPERTS) + len(FACTS))
    assert np.isnan(recalled[0, : len(EXPERTS)]).all() and np.isfinite(recalled[1:]).all()
    return {name: recalled[:, index] / 2 - y / 2 for index, name in enumerate(EXPERTS)}


def typical(halves, unit=1):
    return np.sqrt(np.square(2 * halves[-200:] / unit).mean())


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e12, 1), (0, 1e-20), (0, 1e-250), (-1e290, 1e285)])
def test_a_curved_rule_is_learned_at_any_scale(offset, unit):
    x, y = curved()
    found = errors(x, offset + unit * y)
    assert typical(found["concept"], unit) < 0.35 and typical(found["timeless"], unit) < 0.35
    assert typical(found["linear"], unit) > 0.9


@pytest.mark.parametrize("hardship", ["absurd", "absurd first", "shift", "trend", "constant", "wild cell"])
def test_it_gets_over(hardship):
    (x, y), row = curved(), np.arange(ROWS)
    y = {
        "absurd": np.where(row == 800, 1e300, np.where(row == 500, -1.7e308, y)),
        "absurd first": np.where(row == 0, 1e300, y),
        "shift": y + 1e9 * (row > 250),
        "trend": y + 100 * row,
        "constant": np.where((row < 200) | (abs(row - 500) < 90), 0, y),
    }.get(hardship, y)
    if hardship == "wild cell":
        x[[5, 700], 0] = 1e300, 1e30
    assert typical(errors(x, y)["concept"]) < {"trend": 3, "constant": 0.9}.get(hardship, 0.6)


def test_a_constant_is_answered_exactly_whatever_came_once():
    y = np.full(400, 0.1)
    y[200] = 1e300
    assert not errors(curved(400)[0], y)["concept"][201:].any()


def test_concept_reads_earlier_rows_and_timeless_does_not():
    x, noise = curved()
    y = np.sin(np.arange(ROWS) / 5) + x[:, 0] + 0.01 * noise
    found = errors(x, y)
    assert typical(found["concept"]) < 0.2 and typical(found["timeless"]) > 0.6
    memory = EMPTY.advance(x[:300], None, y[:300], 1)[0]
    after = [memory.advance(x[[row]], None, y[[row]], 1)[0] for row in (0, 1)]
    first, second = (each.recall(each.read(x[:1], None), 1)[0] for each in after)
    assert first[0] != second[0] and first[1] == second[1]


@pytest.mark.parametrize("measurements", [0, 40])
def test_the_means_of_identifiers_are_tallied(measurements):
    random = np.random.default_rng(0)
    which = random.integers(100, size=1500)
    x = np.c_[random.integers(1000, size=(1500, measurements)), 7919 * which % 101].astype(float)
    found = errors(x, 50 + random.normal(size=100)[which])
    assert typical(found["tallies"]) < 0.3 and typical(found["concept"]) < 0.4


def test_relearning_and_small_budgets():
    x, y = curved(600)
    old = EMPTY.advance(x, None, y, 1)[0]
    moved = EMPTY.relearned(old, but_last=10).with_tallies_of(old, 1)
    np.testing.assert_array_equal(moved.learner.store.y, y[:512])
    assert np.isfinite(moved.advance(x, None, y, 1)[1]).all()
    assert typical(errors(x, y, EMPTY._replace(budget=50))["concept"]) < y.std()
    assert np.isnan(EMPTY._replace(budget=0).advance(x, None, y, 1)[1][:, : len(EXPERTS)]).all()


def test_rows_without_cells_have_their_earlier_targets():
    assert typical(errors(np.zeros((400, 0)), np.sin(np.arange(400) / 5))["concept"]) < 0.05
