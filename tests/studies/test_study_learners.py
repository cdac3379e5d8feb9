"""The peers, the memories and the re-encoding wrapper."""

import shutil
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Task
from tfmcache.evaluation.learners.reencoding import (
    MEMORIES,
    Cure,
    DualFifo,
    HeldRow,
    Reencoding,
    Selector,
    SizeVote,
)
from tfmcache.evaluation.learners.registry import find_learner
from tfmcache.evaluation.learners.simple import CosineVote
from tfmcache.evaluation.metrics import score
from tfmcache.evaluation.prequential import prequential, task_of

BAYES = "sklearn.naive_bayes:GaussianNB"
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="CapyMOA needs Java")


def threshold_stream(rows, flip=None):
    x = np.random.default_rng(0).normal(size=(rows, 2))
    y = (x[:, 0] > 0) ^ (np.arange(rows) >= (flip or rows))
    return Stream("threshold", x, y.astype(int))


def hits(learner, stream):
    return prequential(learner, stream)["probabilities"].argmax(1) == stream.y


@pytest.mark.parametrize(
    ("name", "package", "options"),
    [
        ("cosine_vote", "numpy", {}),
        ("logistic", "river", {}),
        ("river_arf", "river", {"n_models": 3}),
        ("extra_trees", "sklearn", {"n_estimators": 3}),
        *[(name, "samlb", {}) for name in ("asml", "evoautoml", "oaml")],
        *[pytest.param(name, "capymoa", {}, marks=needs_java) for name in ("hat", "sam_knn")],
        *[
            pytest.param(name, "capymoa", {"ensemble_size": 5}, marks=needs_java)
            for name in ("arf", "srp", "leveraging_bagging")
        ],
    ],
)
def test_each_peer_learns_a_threshold(name, package, options):
    pytest.importorskip(package)
    stream = threshold_stream(400)
    learner = find_learner(name, options).build(task_of(stream))
    assert hits(learner, stream)[250:].mean() > 0.85


@pytest.mark.parametrize("name", ["river_linear", "river_tree", pytest.param("knn", marks=needs_java)])
@pytest.mark.parametrize("delay", [0, 3])
def test_a_regressor_learns_from_the_last_target_that_it_was_asked_with(name, delay):
    y = 1000 + np.random.default_rng(0).normal(size=delay + 1)  # each target mirrors the newest known one
    stream = Stream("cycle", np.zeros((400, 1)), np.resize([*y, *(2001 - y)], 400))
    learner = find_learner(name, {"last_target": True}).build(task_of(stream, delay))
    assert score(stream.y, prequential(learner, stream, delay)["forecasts"], 300)["r2"] > 0.9


@needs_java
def test_moa_is_told_which_columns_are_nominal():
    pytest.importorskip("capymoa")
    codes = np.random.default_rng(0).integers(12, size=300)
    stream = Stream("parity", codes[:, None].astype(float), codes % 2, nominal={0: 12})
    told, untold = (
        hits(find_learner("hat").build(task_of(version)), version)[100:].mean()
        for version in (stream, replace(stream, nominal={}))
    )
    assert told > 0.95 and untold < 0.8


@needs_java
def test_where_moa_gives_no_answer_the_class_frequencies_do(monkeypatch):
    pytest.importorskip("capymoa")
    learner = find_learner("hat").build(Task(columns=1, classes=2))
    for label in (0, 1, 1, 1):
        learner.learn(np.zeros(1), label)
    monkeypatch.setattr(learner.model, "predict_proba", lambda instance: None)
    assert learner.predict(np.zeros(1)).tolist() == [0.25, 0.75]


@pytest.mark.parametrize("kind", ["MultinomialNB", "BernoulliNB", "ComplementNB"])
def test_naive_bayes_reads_words(kind):
    texts = ["Win a prize now", "see you at home", "a PRIZE, win", "home soon, see"] * 10
    stream = Stream.encode("texts", pd.DataFrame({"body": texts}), [1, 0] * 20)
    assert hits(find_learner("naive_bayes", {"kind": kind}).build(task_of(stream)), stream)[10:].all()


def test_the_drift_gate_speeds_up_recovery():
    stream = threshold_stream(900, flip=600)
    gated, ungated = (hits(CosineVote(task_of(stream), gate=gate), stream)[600:].mean() for gate in (0.15, 2))
    assert gated > ungated + 0.2


def test_the_cosine_vote_survives_missing_and_constant_columns():
    stream = threshold_stream(300)
    stream = replace(stream, x=np.column_stack([stream.x, np.full(300, np.nan), np.full(300, 5000.0)]))
    assert hits(CosineVote(task_of(stream), budget=100), stream)[100:].mean() > 0.85


def kept(memory, rows):
    for value, *rest in rows:
        memory.add(HeldRow(np.array([float(value)]), *rest))
    return [row.x[0] for row in memory.rows()]


def test_fifo_forgets_a_rare_class_and_dual_fifo_keeps_it():
    rows = [(0, 1), *[(value, 0) for value in range(1, 10)]]
    assert kept(MEMORIES["fifo"](4), rows) == [6, 7, 8, 9]
    assert kept(DualFifo(4, long_share=0.5), rows) == [0, 7, 8, 9]


def test_cure_admits_uncertain_rows_and_drops_the_redundant_one_farther_from_the_recent_rows():
    pytest.importorskip("sklearn")
    rows = [(0, 0, 0.0), (10, 0, 0.0), (5, 0, 0.0), (1, 0, 0.9), (20, 0, 0.0), (21, 0, 0.0)]
    # 5 was answered with confidence and is refused; 1 enters, and 0 is its twin farther from 20 and 21.
    assert kept(Cure(4, long_share=0.5), rows) == [10, 1, 20, 21]


class Recorder:
    """A classifier that is sure of its newest label, and keeps what it was fitted on."""

    def __init__(self):
        self.fits = []

    def fit(self, x, y):
        self.classes_, self.newest = np.unique(y), y[-1]
        self.fits.append(x[:, 0].tolist())

    def predict_proba(self, x):
        return np.tile(self.classes_ == self.newest, (len(x), 1))


def test_reencoding_refits_every_k_labels_on_its_newest_rows():
    stream = Stream("cycle", np.arange(10.0)[:, None], np.arange(10) % 3)
    learner = Reencoding(task_of(stream), f"{__name__}:Recorder", budget=2, refresh=3)
    answers = prequential(learner, stream)["probabilities"]
    assert learner.estimator.fits == [[0, 1], [3, 4], [6, 7]]
    assert answers[:3].tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert not learner.answers


def test_reencoding_places_probabilities_by_class_and_records_their_entropy():
    learner = Reencoding(Task(columns=1, classes=4), "sklearn.dummy:DummyClassifier")
    for label in (3, 1):
        learner.learn(np.zeros(1), label)
    assert learner.predict(np.ones(1)).tolist() == [0, 0.5, 0, 0.5]
    learner.learn(np.ones(1), 1)
    assert learner.memory.rows()[-1].uncertainty == pytest.approx(np.log(2) / np.log(4))


def test_most_sizes_outvote_one_that_is_sure():
    vote = SizeVote(Task(columns=1, classes=2), estimator=BAYES)
    [answer] = vote.combine(np.array([[[0.4, 0.6]], [[0.4, 0.6]], [[1.0, 0.0]]]))
    assert answer.argmax() == 1 and answer.sum() == pytest.approx(1)


def test_drift_resilient_tabpfn_is_told_each_rows_time(monkeypatch):
    model = mock.Mock(classes_=[0, 1], predict_proba=mock.Mock(return_value=[[0.5, 0.5]]))
    monkeypatch.setitem(sys.modules, "tabpfn.best_models", mock.Mock(get_best_tabpfn=lambda *_, **__: model))
    stream = Stream("cycle", np.zeros((9, 1)), np.arange(9) % 2)
    prequential(find_learner("dr_tabpfn", {"budget": 3}).build(task_of(stream, delay=2)), stream, delay=2)
    calls = (model.fit.call_args, model.predict_proba.call_args)
    assert [call.kwargs["additional_x"]["dist_shift_domain"].tolist() for call in calls] == [[3, 4, 5], [8]]


def test_tabfm_goes_to_a_gpu_unless_told_otherwise(monkeypatch):
    monkeypatch.setitem(sys.modules, "tabfm", tabfm := mock.Mock())
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for options in ({}, {"device": "cuda:1"}, {"device": "cpu"}):
        find_learner("tabfm", options).build(Task(columns=1, classes=2))
    loads = tabfm.tabfm_v1_0_0_pytorch.load.call_args_list
    assert [load.kwargs["device"] for load in loads] == ["cuda:0", "cuda:1", "cpu"]


def test_the_selector_leaves_a_stale_memory():
    stream = threshold_stream(330, flip=220)
    task, options = task_of(stream), {"estimator": BAYES, "refresh": 5}
    selected = hits(Selector(task, budgets=(20, 300), record=20, **options), stream)
    assert (
        selected[260:].mean() > 0.8 > 0.3 > hits(Reencoding(task, budget=300, **options), stream)[260:].mean()
    )
