"""StreamRegressor as people use it."""

import pickle
import shutil
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from river import checks

from tfmcache import StreamClassifier, StreamPool, StreamRegressor
from tfmcache.adapters.sklearn import SklearnRegressor
from tfmcache.errors import InputError
from tfmcache.serving.pool import RowsRefused
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay

NOISE = 0.3


def line(rows=400):
    a, b, noise = np.random.default_rng(0).normal(size=(3, rows))
    return [{"a": u, "b": v} for u, v in zip(a.tolist(), b.tolist(), strict=True)], 2 * a - b + NOISE * noise


def served(rows, y, model=None, delay=0):
    """(rows, 3): the mean and a 90% interval."""
    model, answers = model or StreamRegressor(), []
    for number, row in enumerate(rows):
        forecast = model.forecast_one(row)
        answers.append([forecast.mean, *forecast.quantiles([0.05, 0.95])])
        if number >= delay:
            model.learn_one(rows[number - delay], y[number - delay])
    assert np.isfinite(answers).all()
    return np.array(answers)


def assert_good(answers, y, error=2 * NOISE):
    (mean, low, high), y = answers[-150:].T, y[-150:]
    assert np.sqrt(np.mean(np.square(mean - y))) < error
    assert np.mean((low <= y) & (y <= high)) > 0.75 and np.median(high - low) < 4 * error


def test_river_checks_pass_with_nothing_skipped():
    model = StreamRegressor(budget=64)
    assert not model._unit_test_skips()
    checks.check_estimator(model)


def test_it_answers_from_the_first_target_on():
    model = StreamRegressor()
    assert model.predict_one({"x": 1}) == 0 and model.predict_quantiles_one({}, [0.1, 0.9]) == [0, 0]
    model.learn_one({"x": 1}, 1234.5)
    assert model.predict_one({"x": 2}) == pytest.approx(1234.5)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e12), (1e-30, 0), (1e200, -1e201)])
def test_the_targets_units_change_nothing(scale, offset):
    rows, y = line()
    plain, moved = served(rows, y), (served(rows, y * scale + offset) - offset) / scale
    assert_good(plain, y)
    np.testing.assert_allclose(moved[50:], plain[50:], atol=0.05)


@pytest.mark.parametrize("slope", [0.05, -1])
def test_a_target_that_trends_out_of_every_range(slope):
    rows, y = line(700)
    y += slope * np.arange(700)
    assert_good(served(rows, y), y, error=3 * NOISE + abs(slope))


@pytest.mark.parametrize("stretch", [slice(0, 300), slice(100, 300)])
def test_a_constant_stretch(stretch):
    rows, y = line(800)
    y[stretch] = 7
    answers = served(rows, y)
    np.testing.assert_allclose(answers[280:300, 0], 7, atol=0.3)
    assert_good(answers, y, error=3 * NOISE)


@pytest.mark.parametrize(("at", "value"), [(0, 1.7e308), (200, 1e12), (200, -1.7e308)])
def test_one_absurd_target_leaves_later_rows_unharmed(at, value):
    rows, y = line()
    y[at] = value
    answers = served(rows, y)
    assert_good(answers, y)
    assert np.abs(answers[at + 10 :, 0]).max() < 30


def test_late_targets():
    rows, y = line(500)
    assert_good(served(rows, y, delay=40), y)


def test_quantiles_come_in_the_order_of_their_levels():
    served(*line(40), model := StreamRegressor())
    levels = [0.9, 1e-6, 0.5, 0.1, 0.999]
    values = model.predict_quantiles_one({"a": 1}, np.array(levels))
    assert np.argsort(values).tolist() == np.argsort(levels).tolist() and {*map(type, values)} == {float}
    assert model.predict_quantiles_one({}, []) == []
    for wrong in ([0], [1], [5, 95], [float("nan")], ["0.5"], 0.5, None, [[0.5]]):
        with pytest.raises(InputError, match="levels between 0 and 1"):
            model.predict_quantiles_one({}, wrong)


def test_numbers_of_every_kind_are_targets():
    kinds = [" 2.5", "1e1", True, np.float32(3), np.int8(4), Decimal("1.5"), Fraction(1, 2), np.array(6.0)]
    rows = line(len(kinds))[0]
    np.testing.assert_array_equal(
        served(rows, kinds), served(rows, [2.5, 10.0, 1.0, 3.0, 4.0, 1.5, 0.5, 6.0])
    )


def test_a_target_that_is_no_finite_number_changes_nothing():
    served(*line(5), model := StreamRegressor())
    before = pickle.dumps(model)
    missing = [None, np.nan, pd.NA, np.ma.masked, "", "nan", Decimal("sNaN")]
    for y in [*missing, -np.inf, 10**5000, "high", "2024-02-01", 1j, [1.0], np.ones(2), {}]:
        with pytest.raises(InputError, match="must be a finite number"):
            model.learn_one({"new": "text"}, y)
    assert pickle.dumps(model) == before
    for y in ([np.inf], ["1"]):
        with pytest.raises(InputError, match="finite numbers"):
            Replay("regressor").feed(np.ones((1, 1)), np.array(y))


def test_frames_skip_only_their_bad_rows():
    (rows, y), model, loop = line(90), StreamRegressor(), StreamRegressor()
    frame, y[3] = pd.DataFrame(rows, index=range(100, 190)), np.nan
    with pytest.raises(RowsRefused) as refused:
        model.learn_many(frame[:50], pd.Series(y[:50]))
    assert list(refused.value.errors) == [3]
    for row in {*range(50)} - {3}:
        loop.learn_one(rows[row], y[row])
    means, bands = model.predict_many(frame[50:]), model.predict_quantiles_many(frame[50:], [0.2, 0.8])
    assert means.index.equals(frame.index[50:]) and bands.columns.tolist() == [0.2, 0.8]
    np.testing.assert_allclose(means, [loop.predict_one(row) for row in rows[50:]], atol=1e-3)
    np.testing.assert_allclose(bands.iloc[0], loop.predict_quantiles_one(rows[50], [0.2, 0.8]), atol=1e-3)


def test_saving_pickling_and_relearning_with_targets_still_to_come(tmp_path):
    (rows, y), model = line(190), StreamRegressor()
    served(rows[:150], y := y + 1e9, model, delay=4)
    model.save(path := tmp_path / "stream")
    resumed = StreamRegressor.load(path), pickle.loads(pickle.dumps(model))
    expected = served(rows[146:], y[146:], model, delay=4)
    for other in resumed:
        np.testing.assert_array_equal(served(rows[146:], y[146:], other, delay=4), expected)
    moved, fresh = StreamRegressor.load(path, relearn=True, budget=100), StreamRegressor(budget=100)
    fresh.learn_many(pd.DataFrame(rows[:146]), y[:146])
    assert moved.predict_one(rows[0], gap=0) == pytest.approx(fresh.predict_one(rows[0]), abs=1e-3, rel=0)


def test_the_other_tasks_checkpoint_or_snapshot_is_refused(tmp_path):
    StreamRegressor().save(numbers := tmp_path / "numbers")
    StreamClassifier().save(classes := tmp_path / "classes")
    for call in (
        lambda: StreamRegressor("default"),
        lambda: StreamClassifier("regressor"),
        lambda: StreamRegressor.load(classes, relearn=True),
        lambda: StreamRegressor.load(numbers, "default"),
        lambda: StreamClassifier.load(numbers),
        lambda: StreamPool().open("a", numbers.read_bytes(), relearn=True),
        lambda: StreamPool("regressor").open("a", classes.read_bytes()),
        lambda: InContextClassifier("regressor"),
    ):
        with pytest.raises(InputError, match=r"is for regression|holds a \w+ stream"):
            call()
    assert StreamRegressor("untrained")._pool.setup.checkpoint.name == "untrained:regressor"


def test_scikit_learn_contract():
    rows, y = line(300)
    X = pd.DataFrame(rows).assign(kind=["u", "v"] * 150)
    model = SklearnRegressor().partial_fit(X[:100], y[:100]).partial_fit(X[100:200], y[100:200])
    with pytest.raises(ValueError, match="finite number"):
        model.partial_fit(X[:2], np.array([1, "high"], object))
    assert model.score(X[200:], y[200:]) > 0.9
    whole = SklearnRegressor().fit(X[:200], y[:200])
    np.testing.assert_allclose(whole.predict(X[200:]), model.predict(X[200:]), atol=1e-3)
    low, high = model.predict_quantiles(X[200:], [0.05, 0.95]).T
    assert np.mean((low < y[200:]) & (y[200:] < high)) > 0.75


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_in_capymoa():
    from capymoa.evaluation import prequential_evaluation
    from capymoa.stream import NumpyStream

    from tfmcache.adapters.capymoa import CapyMOAClassifier, CapyMOARegressor

    rows, y = line(300)
    stream = NumpyStream(pd.DataFrame(rows).to_numpy(), y, target_type="numeric")
    model = CapyMOARegressor(stream.get_schema(), budget=500)
    assert prequential_evaluation(stream, model).rmse() < 1 and model.get_params()["budget"] == 500
    with pytest.raises(InputError, match="needs CapyMOARegressor"):
        CapyMOAClassifier(stream.get_schema())
