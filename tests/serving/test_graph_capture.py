"""CudaGraphRuntime on a pretend GPU, which fails a test on any problem that it notices."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from pretend_gpu import pretend_gpu

from tfmcache import StreamClassifier, StreamPool
from tfmcache.models import FAMILIES
from tfmcache.serving.replay import Replay


def serve(model, rows):
    for row in rows:
        model.predict_one({"x": row % 3})
        model.learn_one({"x": row % 3}, row % 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pool_and_a_replay_agree_with_the_cpu(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = (
        tiny_checkpoint(family, "sinks", window=2, late_records=True, recall=True),
        drawn(40, 2, classes=2),
    )

    def answers(device):
        pool, found = StreamPool(checkpoint, device=device, fast=device == "cuda"), []
        for name in range(3):
            pool.open(name)
        for turn in range(10):
            names = [[0, 1, 2], [2]][turn % 3 == 2]
            rows = [dict(enumerate(x[3 * turn + name])) for name in names]
            found += [p for answer in pool.predict(names, rows) for p in answer.values()]
            pool.learn(names, rows, [y[3 * turn + name] for name in names])
            if turn == 6:
                saved = pool.snapshot(1)
                pool.close(1)
                pool.open(1, saved)
        frame = [dict(enumerate(row)) for row in x]
        pool.learn_many(0, frame, y)
        found += [p for answer in pool.predict_many(0, frame) for p in answer.values()]
        return [*found, *Replay(checkpoint, delay=2, device=device).feed(x[:12], y[:12]).flat]

    expected = answers("cpu")
    with pretend_gpu() as gpu:
        np.testing.assert_allclose(answers("cuda"), expected, atol=1e-3)
    assert gpu.replays > 8


def test_a_regressor_agrees_with_the_cpu():
    x = np.random.default_rng(0).normal(size=(40, 2))
    rows, y = [dict(enumerate(row)) for row in x], x.sum(1)

    def answers(device):
        pool, found = StreamPool("regressor", 8, device, fast=device == "cuda"), []
        pool.open("a")
        pool.learn_many("a", rows, y)
        for row, target in zip(rows[:4], y, strict=False):
            found += pool.predict(["a"], [row])
            pool.learn(["a"], [row], [target])
        return [forecast.mean for forecast in found + pool.predict_many("a", rows)]

    expected = answers("cpu")
    with pretend_gpu() as gpu:
        np.testing.assert_allclose(answers("cuda"), expected, atol=1e-2)
    assert gpu.replays > 2


def test_a_capture_in_inference_mode_serves_outside_it_and_pickles_for_a_cpu():
    with pretend_gpu():
        model = StreamClassifier(budget=16, device="cuda")
        with torch.inference_mode():
            serve(model, range(2))
        serve(model, range(2, 4))
        answer, pickled = model.predict_proba_one({"x": 1}), pickle.dumps(model)
    assert pickle.loads(pickled).predict_proba_one({"x": 1}) == pytest.approx(answer, abs=1e-4)


def test_no_graph_outlives_its_workspace():
    with pretend_gpu() as gpu:
        pool = StreamPool(budget=16)
        for name, row in [("a", {0: 1.0}), ("b", {0: 1.0, 1: 2.0}), ("c", {0: 1.0, 1: 2.0})]:
            pool.open(name)
            pool.learn([name], [row], [0])  # c doubles b's bank, which drops its graphs
        pool.predict(["a"], [{0: 1.0}])
    assert gpu.replays


def test_a_dropped_classifier_frees_its_graphs_without_the_collector():
    with pretend_gpu():
        serve(model := StreamClassifier(budget=16), range(2))
        assert gc.isenabled()
        gc.disable()
        try:
            runtime = weakref.ref(model._pool[0].cache.bank.runtime)
            del model
            assert runtime() is None
        finally:
            gc.enable()
