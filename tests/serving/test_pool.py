import copy
import os

import numpy as np
import pandas as pd
import pytest

from tfmcache import StreamClassifier, StreamPool
from tfmcache.errors import InputError
from tfmcache.serving import export, step
from tfmcache.serving.pool import RowsRefused
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import Setup, Shape
from tfmcache.serving.stream import CachedStream


@pytest.mark.parametrize("fast", [True, False])
def test_any_subset_gets_what_each_stream_gets_alone(drawn, fast):
    random, pool = np.random.default_rng(0), StreamPool(budget=40, fast=fast)
    data = {name: drawn(70, columns=3 if name else 4, classes=2, seed=name) for name in range(13)}
    alone = {name: StreamClassifier(budget=40) for name in data}
    done = dict.fromkeys(data, 0)
    for name in data:
        pool.open(name)
    for turn in range(70):
        if turn == 55:
            pool.close(2)  # the last stream moves into its place
        names = [name for name in random.permutation(list(pool)).tolist() if random.random() < 0.85]
        rows = [dict(enumerate(data[name][0][done[name]])) for name in names]
        labels = [data[name][1][done[name]] for name in names]
        for name, row, label, answer in zip(names, rows, labels, pool.predict(names, rows), strict=True):
            assert answer == pytest.approx(alone[name].predict_proba_one(row), abs=1e-4)
            alone[name].learn_one(row, label)
            done[name] += 1
        pool.learn(names, rows, labels)


def test_a_bad_row_costs_the_rest_of_its_batch_nothing():
    pool = StreamPool(budget=8)
    pool.open("a")
    with pytest.raises(RowsRefused, match="label is missing") as refused:
        pool.learn(["a"] * 3, [{"x": 1}, {"new": 2}, {"x": 3}], ["p", None, "q"])
    assert list(refused.value.errors) == [1]
    assert (pool["a"].cache.written, pool["a"].encoder.width, pool["a"].labels.labels) == (2, 1, ["p", "q"])


def test_closing_streams_returns_their_memory():
    pool = StreamPool(budget=8)
    for name in range(32):
        pool.open(name)
    pool.learn(list(pool), [{"x": 1}] * 32, ["a"] * 32)
    for name in range(31):
        pool.close(name)
    (bank,) = pool.banks.banks.values()
    assert len(bank.state["written"]) <= 4
    pool.close(31)
    assert not pool.banks.banks
    with pytest.raises(InputError, match="no open stream"):
        pool.predict([31], [{}])


def test_a_family_with_few_classes_refuses_one_more_and_goes_on(tiny_checkpoint):
    model = StreamClassifier(tiny_checkpoint("nanotabpfn"))
    for label in range(4):
        model.learn_one({"x": label}, label)
    with pytest.raises(InputError, match="at most 4 classes"):
        model.learn_one({"x": 4}, 4)
    assert list(model.predict_proba_one({"x": 0})) == [0, 1, 2, 3]


def test_a_traced_graph_is_kept_on_disk_and_a_damaged_one_replaced(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TFMCACHE_CACHE", str(tmp_path))
    inputs = ((1, 2), "float64"), ((1,), "float32")
    arguments = Setup.load(tiny_checkpoint("nanotabpfn"), None, "cpu"), Shape(2, 4), step.predict, inputs
    load = export._load_graph.__wrapped__
    arguments += (False,)
    load(*arguments)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    graph = load(*arguments)
    monkeypatch.setattr(export, "_trace", None)
    assert graph and load(*arguments) == graph


@pytest.mark.parametrize(("rows", "columns", "most"), [(10, 10, 70_000), (1, 1000, 5_000_000)])
def test_a_young_stream_is_small(rows, columns, most):
    """Ten thousand of the first must fit in 1 GB beside a process of 300 MB."""
    pool = StreamPool()
    pool.open("a")
    pool.learn(["a"] * rows, [dict.fromkeys(range(columns), float(row)) for row in range(rows)], [0] * rows)
    assert len(pool.snapshot("a")) < most and pool.nbytes("a") < most


def test_growing_rings_share_one_trace(tiny_checkpoint, drawn, monkeypatch):
    traces, trace = [], export._trace
    monkeypatch.setattr(export, "_trace", lambda *arguments: traces.append(1) or trace(*arguments))
    stream, (x, _), sizes = CachedStream(tiny_checkpoint(window=200)), drawn(140), set()
    for row in x:
        stream.learn(row, 1)
        sizes.add(stream.cache.bank.rows)
    assert sizes == {16, 32, 64, 128, 200} and len(traces) == 1 and stream.runtime == "onnxruntime"


FRAME = pd.DataFrame({"x": [1, 2]})


@pytest.mark.parametrize(
    "call",
    [
        lambda model, pool: model.learn_one("text", 1),
        lambda model, pool: model.predict_one([1, 2]),
        lambda model, pool: model.predict_one({}, delay=3),
        lambda model, pool: model.predict_one({}, gap=float("nan")),
        lambda model, pool: model.learn_many(FRAME, FRAME[["x", "x"]]),
        lambda model, pool: model.learn_many(FRAME[["x", "x"]], [0, 1]),
        lambda model, pool: model.learn_many(FRAME, {0: "a", 1: "b"}),
        lambda model, pool: model.learn_many(FRAME.to_numpy(), [0, 1]),
        lambda model, pool: pool.learn("aa", [{}, {}], [0, 1]),
        lambda model, pool: pool.learn(["a", "a"], [{}, {}], "no"),
        lambda model, pool: pool.snapshot("a", budget=3),
        lambda model, pool: pool.open("b", "stream.safetensors"),
        lambda model, pool: pool.open("b", relearn=True),
        lambda model, pool: StreamPool(pool.setup.checkpoint.name, budget=25),
        lambda model, pool: StreamPool(device=0),
        lambda model, pool: Replay().feed(np.ones((2, 1)), np.array([0, 1.5])),
        lambda model, pool: Replay().feed(np.ones((2, 1)), np.array([0, -2])),
        lambda model, pool: Replay().feed(np.array([["a"]]), np.array([0])),
        lambda model, pool: CachedStream().learn(np.ones((1, 2)), 0),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny_checkpoint, call):
    model, pool = StreamClassifier(), StreamPool(tiny_checkpoint("nanotabpfn", window=24))
    pool.open("a")
    with pytest.raises(InputError):
        call(model, pool)
    assert model.predict_proba_one({}) == pool.predict(["a"], [{}])[0] == {}


@pytest.mark.parametrize("labels", [pd.DataFrame({"y": ["p", "q"]}), np.array([["p"], ["q"]])])
def test_one_column_of_labels_is_learned(labels):
    (model := StreamClassifier()).learn_many(FRAME, labels)
    assert list(model.predict_proba_many(FRAME)) == ["p", "q"]
    assert model.predict_many(FRAME).tolist() == [model.predict_one({"x": x}) for x in (1, 2)]


def test_a_stream_is_traced_once_it_has_stopped_growing(tiny_checkpoint, monkeypatch):
    traces, trace = [], export._trace
    monkeypatch.setattr(export, "_trace", lambda *arguments: traces.append(arguments[1]) or trace(*arguments))
    stream = CachedStream(tiny_checkpoint(window=9))
    for row in range(70):
        stream = copy.copy(stream) if row == 40 else stream
        stream.learn(np.ones(min(row + 1, 50)), row % 2)
    assert traces == [Shape(52, 2)]


def test_the_graph_folder_keeps_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FOLDER_BYTES", 250)
    for age, name in enumerate(["c.graph", "a.graph", "b.graph", "other"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    export._prune(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"c.graph", "a.graph", "other"}


def test_a_prediction_ignores_whatever_an_unknown_feature_holds():
    (model := StreamClassifier()).learn_one({"x": 1}, "a")
    assert model.predict_proba_one({"x": 1, "meta": [1, 2]}) == model.predict_proba_one({"x": 1})
