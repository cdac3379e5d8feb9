import datetime as dt
import json
import pickle
from collections import defaultdict
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES, MAX_COLUMNS
from tfmcache.streams.labels import LabelCodes
from tfmcache.streams.values import RowEncoder

NAN = float("nan")
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
values = st.one_of(
    st.none(),
    st.floats(),
    st.integers(),
    st.booleans(),
    st.sampled_from(["a", "b", "?", "7"]),
    st.datetimes(),
)
streams = st.lists(st.dictionaries(st.sampled_from(["a", "b", 2, (1, "c"), None]), values), max_size=8)
KEYS = [
    *["a", 2**70, 1.5, float("inf"), True, None, (1, ("a", None)), b"\xff", frozenset({1, 2})],
    *[np.int8(7), np.float32(0.1), np.str_("s"), np.False_, np.datetime64("2024-01-02T03:04:05.000000006")],
    *[dt.datetime(2024, 1, 2, 3, tzinfo=dt.UTC), dt.date(2023, 1, 2), Decimal("2.25")],
]


def through_json(saved):
    return type(saved).from_state(json.loads(json.dumps(saved.state(), allow_nan=False)))


@pytest.mark.parametrize(
    "missing",
    [
        *[None, NAN, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), np.ma.masked, Decimal("NaN")],
        *[
            float("inf"),
            -np.inf,
            10**400,
            "",
            " ",
            "?",
            "NA",
            "n/a",
            "NaN",
            "null",
            "None",
            "-inf",
            "#DIV/0!",
        ],
    ],
    ids=lambda value: repr(value)[:20],
)
def test_every_spelling_of_missing(missing):
    for present in ("a", 1.5):
        encoder = RowEncoder()
        encoder.learn({"x": present, "y": 1.0})
        assert_array_equal(encoder.learn({"x": missing, "y": 1.0}), [NAN, 1])


@pytest.mark.parametrize(
    ("value", "number"),
    [
        *[
            (1e300, 1e300),
            (1e-300, 1e-300),
            (1.7e9 + 1, 1_700_000_001),
            (True, 1),
            (np.True_, 1),
            ("FALSE", 0),
        ],
        *[
            (" 2.5 ", 2.5),
            ("\N{MINUS SIGN}3", -3),
            (Decimal("0.5"), 0.5),
            (Fraction(1, 4), 0.25),
            (np.uint8(9), 9),
        ],
        *[
            (dt.timedelta(minutes=2), 120),
            (np.timedelta64(3, "s"), 3),
            (dt.time(1, 1), 3660),
            ("01:01", 3660),
        ],
    ],
)
def test_numbers_pass_through(value, number):
    encoder = RowEncoder()
    for _ in range(2):  # The second row takes the fast path, if its types allow.
        assert encoder.learn({"x": value, "y": value}).tolist() == [number, number]


def test_numbers_whose_sum_overflows():
    encoder = RowEncoder()
    encoder.learn({"a": 1.0, "b": 1.0})
    assert encoder.learn({"a": 1.7e308, "b": 1.7e308}).tolist() == [1.7e308, 1.7e308]


@pytest.mark.parametrize("text", ["8e2569614270f3", "8e2569614270", "2024_01", "2024-13-45"])
def test_text_that_resembles_a_number_is_a_category(text):
    encoder = RowEncoder()
    encoder.learn({"x": "first"})
    assert encoder.learn({"x": text}).tolist() == [1]


@pytest.mark.parametrize(
    "moment",
    [
        dt.datetime(2024, 2, 1, 6, 30),
        pd.Timestamp("2024-02-01 06:30"),
        np.datetime64("2024-02-01T06:30", "ns"),
        "2024-02-01 06:30:00",
        "2024-02-01T06:30Z",
    ],
)
def test_a_moment_is_seconds_hour_weekday_and_day_of_year(moment):
    assert RowEncoder().learn({"t": moment}).tolist() == [1706769000, 6.5, 3, 32]


def test_a_time_zone_moves_the_seconds_but_not_the_local_hour():
    assert RowEncoder().learn({"t": "2024-02-01T06:30+02:00"}).tolist() == [1706769000 - 7200, 6.5, 3, 32]


def test_columns_come_and_go():
    encoder = RowEncoder()
    assert encoder.learn({}).shape == (0,)
    assert_array_equal(encoder.learn({"x10": 1, "x2": None}), [NAN, 1])
    assert_array_equal(encoder.encode({"x10": 1, "a": 5}), [NAN, 1])
    assert_array_equal(encoder.learn({"a": 5, "x2": 3}), [3, NAN, 5])


def test_codes_and_numbers_never_share_a_column():
    encoder = RowEncoder()
    rows = [encoder.learn({"x": value}).tolist() for value in (0, "low", 1, "high")]
    assert_array_equal(rows[1:], [[NAN, 0], [1, NAN], [NAN, 1]])


def test_an_unseen_category_is_predicted_with_its_future_code():
    encoder = RowEncoder()
    encoder.learn({"x": None})
    for i in range(300):
        assert encoder.encode({"x": f"id{i}"}).tolist() == encoder.learn({"x": f"id{i}"}).tolist()


def test_identifiers_do_not_grow_memory_and_late_categories_still_differ():
    encoder, sizes = RowEncoder(), []
    for i in range(3000):
        encoder.learn({"id": f"row {i}", "document": f"{i} words " * 100})
        if i % 1000 == 999:
            sizes.append(len(pickle.dumps(encoder)))
    assert sizes[0] == sizes[2] < 30_000
    assert (
        encoder.learn({"id": "new"})[1]
        == encoder.learn({"id": "new"})[1]
        != encoder.learn({"id": "other"})[1]
    )


def test_the_input_is_left_alone():
    encoder, row = RowEncoder(), defaultdict(float, a=1.0)
    encoder.learn({"a": 1.0, "b": 2.0})
    assert_array_equal(encoder.encode(row), [1, NAN])
    assert row == {"a": 1.0}


@pytest.mark.parametrize(
    "bad", [{"z": [1, 2]}, {"z": np.ones(2)}, dict.fromkeys(range(MAX_COLUMNS - 2), 1.0)], ids=len
)
def test_a_refused_row_changes_nothing(bad):
    encoder = RowEncoder()
    encoder.learn({"a": "red", "b": 1})
    before = encoder.state()
    with pytest.raises(InputError):
        encoder.learn({"a": "blue", "b": "text", **bad})
    assert encoder.state() == before


@quick
@given(streams)
def test_key_order_predicting_and_resuming_change_nothing(rows):
    plain, disturbed = RowEncoder(), RowEncoder()
    for row in rows:
        disturbed = pickle.loads(pickle.dumps(through_json(disturbed)))
        disturbed.encode({"a": "never learned", "b": 1.0, "new": 1})
        assert_array_equal(disturbed.learn(dict(reversed(row.items()))), plain.learn(row))


@quick
@given(
    st.lists(st.tuples(values, values, st.floats(), st.booleans()), min_size=1, max_size=10),
    st.integers(0, 10),
)
def test_columns_equal_rows(table, cut):
    by_row, by_column = RowEncoder(), RowEncoder()
    encoded = []
    for part in filter(None, (table[:cut], table[cut:])):
        b, a, c, labelled = zip(*part, strict=True)
        for block in by_column.learn_columns({"b": b, "a": a, "c": np.array(c)}, np.array(labelled)):
            encoded.extend(block)
    for (b, a, c, labelled), row in zip(table, encoded, strict=True):
        assert_array_equal(row, (by_row.learn if labelled else by_row.encode)({"a": a, "b": b, "c": c}))
    assert by_row.state() == by_column.state()


def test_any_usual_key_survives_json():
    encoder, row = RowEncoder(), {key: float(i) for i, key in enumerate(KEYS)}
    learned = encoder.learn(row)
    assert_array_equal(through_json(encoder).encode(row), learned)


def test_labels_keep_their_order_and_types():
    codes, labels = LabelCodes(), [key for key in KEYS if key is not None]
    assert [codes.code(label) for label in labels * 2] == [*range(len(labels))] * 2
    assert [(type(y), y) for y in through_json(codes).labels] == [(type(y), y) for y in labels]


@pytest.mark.parametrize("label", [None, NAN, pd.NA, pd.NaT, [1], np.ones(2)], ids=repr)
def test_missing_and_unhashable_labels_are_refused(label):
    with pytest.raises(InputError, match="label"):
        LabelCodes().code(label)


def test_the_class_limit_spares_known_classes():
    codes = LabelCodes()
    for label in range(MAX_CLASSES):
        codes.code(label)
    with pytest.raises(InputError, match=f"at most {MAX_CLASSES}"):
        codes.code("one more")
    assert (codes.code(5), len(codes)) == (5, MAX_CLASSES)


def test_a_label_that_json_cannot_hold_is_named():
    codes = LabelCodes()
    codes.code(range(3))
    with pytest.raises(InputError, match="range"):
        codes.state()
