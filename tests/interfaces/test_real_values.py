"""Inputs as people really have them, through StreamClassifier with its default settings."""

import pickle
import uuid
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfmcache import StreamClassifier, StreamPool
from tfmcache.errors import InputError


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows).tolist()


def answers(rows, model=None):
    model, result = model or StreamClassifier(), []
    for x, y in rows:
        result.append(model.predict_proba_one(x))
        model.learn_one(x, y)
    return result


def final_accuracy(rows, last=100):
    tail = zip(answers(rows)[-last:], rows[-last:], strict=True)
    return np.mean([max(answer, key=answer.get) == y for answer, (_, y) in tail])


def signs(rows=400):
    return [({"x": value}, value > 0) for value in noise(rows)]


def test_it_answers_from_the_first_label_on():
    model = StreamClassifier()
    assert model.predict_proba_one({"x": 1}) == {} and model.predict_one({"x": 1}) is None
    answers([({"x": value}, "a") for value in noise(50)], model)
    assert model.predict_proba_one({"x": 1}) == {"a": 1.0}
    model.learn_one({"x": 9}, "b")
    assert min(model.predict_proba_one({"x": 1}).values()) > 0 and model.predict_one({"x": 0}) == "a"


def test_it_recovers_from_a_flipped_rule():
    assert final_accuracy([(x, y != (row >= 500)) for row, (x, y) in enumerate(signs(700))]) > 0.93


@pytest.mark.parametrize("classes", [25, 100])
def test_many_classes(classes):
    labels = np.random.default_rng(0).integers(classes, size=12 * classes).tolist()
    assert final_accuracy([({"x": y % 10, "z": y // 10}, y) for y in labels]) > 0.9


def test_a_cycle_of_classes_with_a_telling_feature():
    assert final_accuracy([({"x": row % 25}, row % 25) for row in range(400)]) > 0.95


def test_unseen_and_absent_features_give_probabilities():
    model = StreamClassifier()
    answers(signs(50), model)
    assert model.predict_proba_one({"x": 1, "z": 5}) == model.predict_proba_one({"x": 1})
    assert sum(model.predict_proba_one({}).values()) == pytest.approx(1, abs=1e-9)


def test_rows_with_no_features_still_teach_the_class_shares():
    assert final_accuracy([({}, value > -1.3) for value in noise(200)]) > 0.8


@pytest.mark.parametrize("before", [{}, {"x": float("nan")}])
def test_a_column_that_starts_after_the_ring_wrapped_is_learned(before):
    others = noise(2700, seed=1)
    rows = [
        ({"other": others[row]} | (x if row > 2200 else before), y) for row, (x, y) in enumerate(signs(2700))
    ]
    assert final_accuracy(rows) > 0.93


def test_every_spelling_of_missing_is_the_same():
    def rows(missing):
        return [
            ({"c": "a" if y else missing[row % len(missing)]}, y) for row, (_, y) in enumerate(signs(200))
        ]

    assert answers(rows([pd.NA, None, float("nan"), pd.NaT])) == answers(rows([None]))
    assert final_accuracy(rows([None]), last=50) > 0.95


def test_a_change_in_a_large_constant_is_seen():
    changed = [row > 600 and value > 0 for row, value in enumerate(noise(800))]
    assert final_accuracy([({"x": 5000.0 + y}, y) for y in changed]) > 0.95


@pytest.mark.parametrize("at", [0, 150])
def test_absurd_values_leave_later_rows_unharmed(at):
    rows = signs(300)
    rows[at:at] = [({"x": value}, True) for value in (1e300, float("inf"), -1.7e308, 10**400)]
    assert np.isfinite([p for answer in answers(rows) for p in answer.values()]).all()
    assert final_accuracy(rows) >= final_accuracy(signs(300)) - 0.02


def test_datetimes_booleans_and_timestamps_are_learned():
    hours = np.random.default_rng(0).integers(1, 9, 500).cumsum().tolist()
    moments = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in hours]
    assert final_accuracy([({"t": moment}, 8 <= moment.hour < 18) for moment in moments]) > 0.93
    assert final_accuracy([({"flag": y}, str(y)) for _, y in signs(200)]) > 0.97
    assert final_accuracy([({"t": 1.7e9 + x["x"]}, y) for x, y in signs(300)]) > 0.95


def test_text_that_looks_like_a_number_is_a_category():
    assert final_accuracy([({"h": "8e2569614270f3" if y else "9e1"}, y) for _, y in signs(200)]) > 0.97


def test_an_identifier_column_neither_grows_memory_nor_hides_the_signal():
    model, sizes = StreamClassifier(budget=256), []
    for seed in (1, 2):
        rows = [
            ({"x": value, "id": uuid.uuid5(uuid.NAMESPACE_OID, str(value)).hex}, value > 0)
            for value in noise(400, seed)
        ]
        answers(rows, model)
        sizes.append(len(pickle.dumps(model)))
    assert sizes[0] == sizes[1]
    assert final_accuracy(rows) > 0.93


def test_predicting_changes_nothing():
    curious, plain = StreamClassifier(), StreamClassifier()
    for x, y in signs(80):
        (
            curious.predict_one(x),
            curious.predict_one({"x": 2e5, "new": "text"}),
            curious.predict_one({"x": "a"}),
        )
        curious.learn_one(x, y), plain.learn_one(x, y)
    assert answers(signs(20), curious) == answers(signs(20), plain)


def test_labels_may_arrive_out_of_order_and_stay_after_leaving_the_window():
    model, rows = StreamClassifier(budget=8), [({"x": number}, f"label {number}") for number in range(3)]
    for x, _ in rows:
        model.predict_one(x)
    answers([rows[2], rows[0], rows[1], *[rows[0]] * 10], model)
    assert set(model.predict_proba_one({"x": 0})) == {y for _, y in rows}


def test_a_prediction_does_not_depend_on_the_other_streams_in_its_batch():
    pool, names = StreamPool(), ["contrary", "plain"]
    for name in names:
        pool.open(name)
    for x, y in signs(60):
        pool.learn(names, [{"x": 1e6 * x["x"]}, x], [not y, y])
    [alone] = pool.predict(["plain"], [{"x": 0.8}])
    contrary, together = pool.predict(names, [{"x": 8e5}, {"x": 0.8}])
    assert together == pytest.approx(alone, abs=1e-4) and together[True] > 0.5 > contrary[True]


def test_a_thousand_classifiers_share_their_weights():
    assert len({id(StreamClassifier()._pool.setup.model) for _ in range(1000)}) == 1


def test_a_thousand_columns_are_served_and_one_more_is_refused():
    x = np.random.default_rng(0).normal(size=(90, 1000))
    x[:, 500] = np.sign(x[:, 500])
    assert final_accuracy([(dict(enumerate(row)), row[500]) for row in x], last=20) > 0.85
    with pytest.raises(InputError, match="1,000"):
        StreamClassifier().learn_one(dict.fromkeys(range(1001), 0.0), "a")


def three_columns(transform=lambda value: value, order=(0, 1, 2)):
    table = np.random.default_rng(0).normal(size=(90, 3)).round(2)
    return [
        ({key: transform(row[key]) if key == 0 else row[key] for key in order}, row[0] > row[1])
        for row in table
    ]


@settings(max_examples=5)
@given(st.integers(-30, 30), st.floats(-1e6, 1e6))
def test_rescaling_and_shifting_a_column_changes_nothing(exponent, shift):
    rows = three_columns(lambda value: (value + shift) * 10.0**exponent)
    # Whole numbers may be identifiers, so the long memory also tallies them.
    budget = 2048 if all(x[0] % 1 == 0 and abs(x[0]) <= 2.0**64 for x, _ in rows) else None
    moved, plain = (answers(each, StreamClassifier(budget=budget)) for each in (rows, three_columns()))
    for answer, expected in zip(moved, plain, strict=True):
        assert answer == pytest.approx(expected, abs=1e-3)


@settings(max_examples=3)
@given(st.permutations([0, 1, 2]))
def test_the_order_of_keys_changes_nothing(order):
    assert answers(three_columns(order=order)) == answers(three_columns())


@settings(max_examples=5)
@given(st.integers(0, 89))
def test_pickling_anywhere_changes_nothing(cut):
    rows, model = three_columns(), StreamClassifier()
    before = answers(rows[:cut], model)
    assert before + answers(rows[cut:], pickle.loads(pickle.dumps(model))) == answers(rows)


@pytest.mark.parametrize(("kind", "taken"), [(float, 10), (np.float32, 10), (lambda y: round(y, 1), 20)])
def test_fractional_labels_soon_point_to_the_regressor(kind, taken):
    model = StreamClassifier()
    with pytest.raises(InputError, match="StreamRegressor"):
        answers([({"x": row}, kind(row + 0.123)) for row in range(50)], model)
    assert len(model.predict_proba_one({"x": 0})) == taken


@pytest.mark.parametrize("levels", [np.arange(40.0), np.arange(0.5, 10.5, 0.5), np.arange(7) / 3])
def test_whole_floats_and_rating_levels_are_classes(levels):
    model = StreamClassifier()
    model.learn_many(pd.DataFrame({"x": levels}), levels)
    assert list(model.predict_proba_one({"x": 0})) == levels.tolist()
