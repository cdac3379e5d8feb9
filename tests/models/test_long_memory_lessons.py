"""However a long memory's work is split, saved or interrupted, it ends the same to the bit."""

import pickle

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.fast_weights import FastWeights
from tfmcache.models.long_memory.memory import EXPERTS, LongMemory

SPREAD = LongMemoryConfig(spread_rows=16, solves_rare=True, fresh_share=0.1)


def stream(task, rows=420):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3))
    score = x[:, 0] * x[:, 1] + random.normal(size=rows)
    x[:200, 2], x[::7, 0], x[:, 1] = np.nan, np.nan, (40 * x[:, 1]).round()
    cuts = {"classes": [-1, 0, 1], "rare": [2.5]}
    return x, score if task == "numbers" else np.digitize(score, cuts[task])


def assert_same(first, second):
    first, second = first.arrays(), second.arrays()
    for name in first.keys() - {"scores", "doubt"}:
        np.testing.assert_array_equal(first[name], second[name], name)


@pytest.mark.parametrize("config", [LongMemoryConfig(), SPREAD])
@pytest.mark.parametrize("task", ["classes", "rare", "numbers"])
def test_row_by_row_and_through_snapshots_it_is_as_in_one_call(task, config):
    (x, y), memory = stream(task), LongMemory(config, 300, regresses=task == "numbers")
    empty, position = memory, (np.arange(len(y)) - 5).clip(0)
    whole, own, late = empty.advance(x, None, y, 4, (x, None, position))
    for row, cells in enumerate(x):
        if row in (3, 128, 136, 300):
            memory = empty.restored(memory.arrays())
        if row in (131, 265):
            memory = pickle.loads(pickle.dumps(memory))
        read = memory.read(cells[None, : 2 if row < 200 else 3], None)
        np.testing.assert_allclose(memory.recall(read, 4)[0], own[row], atol=1e-3)
        if 0 < row < len(y) - 5:
            asked = memory.recall(memory.read(x[[0, row + 5]], None), 4)
            np.testing.assert_allclose(asked[1], late[row + 5], atol=1e-3)
        memory = memory.learn((cells, (), y[row].item()), read)
    assert_same(memory, whole)


def test_steps_are_spread_over_rows_and_survive_an_interrupt(monkeypatch):
    (x, y), gradients, rows = stream("numbers", 272), FastWeights.gradients, []
    empty = LongMemory(SPREAD, 4096, regresses=True)
    expected, memory = empty.advance(x, None, y, 1)[0], empty.advance(x[:255], None, y[:255], 1)[0]

    def noted(*arguments):
        rows.append(memory.written)
        if len(rows) == 3:
            raise KeyboardInterrupt
        gradients(*arguments)

    monkeypatch.setattr(FastWeights, "gradients", noted)
    while (row := memory.written) < len(y):
        try:
            memory = memory.learn((x[row], (), y[row]), memory.read(x[[row]], None))
        except KeyboardInterrupt:
            continue
    assert len(set(rows)) > 3 and not memory.lesson
    assert_same(memory, expected)


def test_two_futures_of_one_memory_do_not_share_their_rows():
    (x, y), empty = stream("classes", 4400), LongMemory(LongMemoryConfig(most_steps=2), 65_536)
    memory = empty.advance(x[:4096], None, y[:4096], 4)[0]
    for start in (4096, 4224):  # at least one of the two blocks has room on the shelf
        block = slice(start, start + 128)
        first = memory.advance(x[block], None, y[block], 4)[0]
        before = first.learner.store.x.copy()
        memory.advance(-x[block], None, y[block], 4)
        np.testing.assert_array_equal(first.learner.store.x, before)
        memory = first


def test_a_solved_linear_path_ranks_a_rare_class_better():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(6000, 8)), random.integers(6, size=(6000, 4))]
    risk = x[:, 0] + x[:, 1] / 2 + x[:, 8] / 3
    y = (risk + random.logistic(size=len(x)) > 5.5).astype(int)

    def ranking(config, expert):
        recalled = LongMemory(config, 65_536).advance(x, None, y, 2)[1]
        return roc_auc_score(y[2000:], recalled[2000:, 2 * EXPERTS.index(expert) + 1])

    for expert in ("linear", "timeless"):
        assert ranking(SPREAD, expert) > ranking(LongMemoryConfig(), expert) + 0.01
