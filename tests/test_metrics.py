import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tfmcache.evaluation.metrics import RegressionCard, Scorecard


def scored(y, probabilities, chunks=1, kind=Scorecard, **options):
    scorecard = kind(**options)
    for rows in np.array_split(np.arange(len(y)), chunks):
        scorecard.update(np.asarray(y)[rows], np.asarray(probabilities)[rows])
    return scorecard


@pytest.mark.parametrize("chunks", [1, 7, 700])
def test_scores_equal_scikit_learn(chunks):
    random = np.random.default_rng(0)
    y, probabilities = random.integers(4, size=600), random.dirichlet(np.ones(4), 600)
    scores = scored(y, probabilities, chunks).summary()
    y, probabilities, answer = y[100:], probabilities[100:], probabilities[100:].argmax(1)
    assert (scores["rows"], scores["scored"]) == (600, 500)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y, answer))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, answer))
    assert scores["kappa"] == pytest.approx(metrics.cohen_kappa_score(y, answer))
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, probabilities))
    assert scores["kappa_t"] == pytest.approx(1 - (1 - scores["accuracy"]) / (1 - scores["no_change"]))


@pytest.mark.parametrize("delay", [0, 1, 30])
@pytest.mark.parametrize("chunks", [1, 40])
def test_baselines_see_only_labels_that_have_arrived(delay, chunks):
    y = np.repeat(np.random.default_rng(1).integers(-1, 3, size=100), 3)
    hits = []
    for row in delay + np.flatnonzero(y[delay:] >= 0):
        known = [label for label in y[: row - delay] if label >= 0] or [-1]
        counts = Counter(known)
        hits.append([known[-1] == y[row], max(sorted(counts), key=counts.get) == y[row]])
    scores = scored(y, np.zeros((300, 0)), chunks, warmup=0, delay=delay).summary()
    assert scores["scored"] == len(hits)
    assert [scores["no_change"], scores["majority"]] == pytest.approx(np.mean(hits, axis=0))


@pytest.mark.parametrize(("delay", "rows"), [(0, 200), (150, 50), (10**12, 0)])
def test_the_warm_up_starts_when_labels_do(delay, rows):
    assert (
        scored(np.zeros(300, int), np.ones((300, 1)), 3, warmup=100, delay=delay).summary()["scored"] == rows
    )


def test_no_answer_is_wrong_and_classes_may_grow():
    scorecard = Scorecard(warmup=0)
    scorecard.update(np.array([0]), np.zeros((1, 0)))
    scorecard.update(np.array([0, 0, 1]), np.array([[0.0], [1.0], [1.0]]))
    scorecard.update(np.array([1]), np.array([[0.2, 0.8]]))
    assert scorecard.summary()["accuracy"] == 2 / 5
    assert np.isfinite(scorecard.summary()["log_loss"])


def test_calibration_error_adds_both_directions():
    y, probabilities = [0, 1, 0, 0], [[0.9, 0.1]] * 2 + [[0.6, 0.4]] * 2
    assert scored(y, probabilities, warmup=0).summary()["calibration_error"] == pytest.approx(0.4)


def test_undefined_scores_are_none():
    assert scored([0] * 50, np.ones((50, 1))).summary()["accuracy"] is None
    one_class = json.loads(json.dumps(scored([0] * 150, np.ones((150, 1))).summary(), allow_nan=False))
    assert (one_class["accuracy"], one_class["kappa"], one_class["kappa_t"]) == (1, None, None)


def test_broken_probabilities_are_not_scored():
    with pytest.raises(ValueError, match="finite"):
        scored([0], [[np.nan]])


def test_the_curve_shows_a_drift_in_constant_memory():
    y = np.repeat([0, 1], 40_000)
    short, long = (scored(y[:rows], np.tile([1.0, 0.0], (rows, 1)), 20) for rows in (1000, 80_000))
    curve = long.curve()
    assert curve["tfmcache"] == [float(row <= 40_000) for row in curve["row"]]
    assert curve["row"][-1] == 80_000
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 100


@pytest.mark.parametrize("sharpness", [0.001, 1, 40])
def test_ranking_scores_match_scikit_learn_at_rare_positives(sharpness):
    random = np.random.default_rng(0)
    y = (random.random(40_000) < 0.009).astype(int)
    p = 1 / (1 + np.exp(-sharpness * (random.normal(size=len(y)) + 2 * y - 3)))
    scorecards = [scored(y, np.c_[1 - p, p], chunks, warmup=0) for chunks in (1, 7)]
    assert scorecards[0].by_class() == scorecards[1].by_class() and scorecards[0].positive_class() == 1
    scores = scorecards[0].summary()
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, p), abs=1e-4)
    assert scores["average_precision"] == pytest.approx(metrics.average_precision_score(y, p), abs=1e-3)


def test_many_classes_are_averaged_also_if_one_comes_late():
    random = np.random.default_rng(0)
    y = np.r_[random.integers(2, size=200), random.integers(3, size=200)]
    p = random.dirichlet([1, 1, 1], 400).round(1)
    p[:200, 2] = 0
    scorecard = Scorecard(warmup=0)
    scorecard.update(y[:200], p[:200, :2])
    scorecard.update(y[200:], p[200:])
    scores, truth = scorecard.summary(), np.eye(3)[y]
    assert scorecard.positive_class() is None
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, p))
    assert scores["average_precision"] == pytest.approx(metrics.average_precision_score(truth, p))
    recalls = metrics.recall_score(y, p.argmax(axis=1), average=None)
    assert [each["recall"] for each in scorecard.by_class()] == pytest.approx(recalls)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 2.0**40), (1e200, 0), (1e-200, 0)])
@pytest.mark.parametrize(("delay", "chunks"), [(0, 1), (30, 40)])
def test_regression_scores_equal_scikit_learn_at_any_scale(scale, offset, delay, chunks):
    y, noise = np.random.default_rng(0).integers(-50, 50, (2, 500)) + np.arange(500.0) * [[1], [0]]
    y[::7] = np.nan
    forecasts = (y + noise)[:, None] + [0, -20, 40]
    scores = scored(
        y * scale + offset, forecasts * scale + offset, chunks, RegressionCard, delay=delay
    ).summary()
    known, rows = pd.Series(y).shift(delay + 1), ~np.isnan(y) & (np.arange(500) >= 100 + delay)
    series = {"": forecasts[:, 0], "last_target_": known.ffill(), "running_mean_": known.expanding().mean()}
    for prefix, given in series.items():
        pair = y[rows], given[rows]
        expected = (
            metrics.r2_score(*pair),
            metrics.mean_absolute_error(*pair),
            metrics.root_mean_squared_error(*pair),
        )
        found = [scores[prefix + key] for key in ("r2", "mae", "rmse")]
        assert np.divide(found, [1, scale, scale]) == pytest.approx(expected, rel=1e-5)
    assert scores["coverage"] == pytest.approx(((noise >= -40) & (noise <= 20))[rows].mean(), abs=0.01)
    assert scores["width"] / scale == pytest.approx(60)


def test_a_constant_target_has_no_r2_and_no_answer_counts_as_the_mean():
    short, long = (scored(np.full(n, 0.1), np.full((n, 3), np.nan), 7, RegressionCard) for n in (900, 90_000))
    assert [long.summary()[key] for key in ("r2", "mae", "coverage", "width")] == [None, 0, None, None]
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 100
