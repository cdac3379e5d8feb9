"""Columns that once blinded the long memory."""

import numpy as np
import pytest

from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.memory import EXPERTS, LongMemory

EMPTY = LongMemory(LongMemoryConfig(), 4096)


def accuracy(x, y, expert):
    recalled, start = EMPTY.advance(x, None, y.astype(int), 2)[1][-500:], 2 * EXPERTS.index(expert)
    return (recalled[:, start : start + 2].argmax(1) == y[-500:]).mean()


def test_a_wild_first_value_does_not_set_the_origin():
    x = np.random.default_rng(0).normal(size=(1500, 2))
    y, x[0, 0] = x[:, 0] > 0, 99999999
    assert accuracy(x, y, "timeless") > 0.9


def test_the_first_rows_of_a_wide_table_do_not_fix_its_thresholds():
    x = np.random.default_rng(0).normal(size=(3000, 50))
    y = x[:, 0] > 0
    x[150:] += 10
    assert accuracy(x, y, "timeless") > 0.85


@pytest.mark.parametrize(("largest", "measurements"), [(2**62, 0), (10**6, 40)])
def test_identifiers_are_tallied_however_large_or_crowded(largest, measurements):
    random = np.random.default_rng(0)
    ids, labels, which = (
        random.integers(largest // 2, largest, 100),
        np.arange(100) % 2,
        random.integers(100, size=1500),
    )
    x = np.c_[random.integers(1000, size=(1500, measurements)), ids[which]].astype(float)
    assert accuracy(x, labels[which], "tallies") > 0.95


def test_relearning_survives_a_column_that_left_the_store():
    x, y = np.random.default_rng(0).normal(size=(600, 3)), np.arange(600) % 2
    x[5:, 2] = np.nan
    small = LongMemory(LongMemoryConfig(), 200)
    old = small.advance(x[:400], None, y[:400], 2)[0]
    moved = small.relearned(old, but_last=1).with_tallies_of(old, 2)
    assert moved.advance(x[400:], None, y[400:], 2)[0].written == moved.written + 200
