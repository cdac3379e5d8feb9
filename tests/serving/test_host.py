"""An interrupt, a copy, a fork or the host program's settings never corrupt a stream."""

import copy
import itertools
import os
import pickle
import subprocess
import sys
import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import ThreadpoolController

from tfmcache import StreamClassifier, StreamPool
from tfmcache.models.long_memory.learner import Learner
from tfmcache.serving.replay import Replay
from tfmcache.serving.stream import CachedStream


def example(row):
    return {"n": row * 7 % 5, "kind": "uvw"[row % 3]}, row % 2


def serve(model, rows):
    answers = []
    for x, y in map(example, rows):
        answers += model.predict_proba_one(x).values()
        model.learn_one(x, y)
    return answers


@contextmanager
def interrupt_at(line):
    """Ctrl-C before the serving code's nth line."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(
            ("pool.py", "stream.py", "bank.py", "runtime.py", "replay.py", "chunks.py", "learner.py")
        ):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def test_an_interrupt_anywhere_leaves_a_whole_number_of_rows(tiny_checkpoint, tmp_path):
    start, query = StreamClassifier(tiny_checkpoint("nanotabpfn")), {"n": 1, "kind": "new"}
    serve(start, range(14))
    # The first row brings a category, and the second a class, larger rings and a refresh.
    X, y = pd.DataFrame([query, {"n": 2, "kind": "u"}]), pd.Series([0, 2])
    twin, expected = copy.copy(start), []
    for rows in (slice(0, 0), slice(0, 1), slice(1, 2)):
        twin.learn_many(X[rows], y[rows])
        expected.append(twin.predict_proba_one(query))
    reached = set()
    for line in itertools.count(0, 5):
        model = copy.copy(start)
        try:
            with interrupt_at(line):
                model.learn_many(X, y)
            break
        except KeyboardInterrupt:
            model.save(tmp_path / "stream")
        reached.add(learned := model._pool[0].cache.written - 14)
        assert model.predict_proba_one(query) == expected[learned]
        assert StreamClassifier.load(tmp_path / "stream").predict_proba_one(query) == expected[learned]
    assert reached == {0, 1, 2}


def test_an_interrupt_anywhere_in_an_update_of_the_long_memory():
    start, (x, y) = StreamClassifier(), example(255)
    X, labels = zip(*map(example, range(255)), strict=True)
    start.learn_many(pd.DataFrame(X), labels)
    (twin := copy.copy(start)).learn_one(x, y)
    expected, reached = {255: start.predict_proba_one(x), 256: twin.predict_proba_one(x)}, set()
    for line in itertools.count(0, 29):
        model = copy.copy(start)
        try:
            with interrupt_at(line):
                model.learn_one(x, y)
            break
        except KeyboardInterrupt:
            reached.add(written := model._pool[0].cache.written)
            assert model.predict_proba_one(x) == expected[written]
    assert reached == {255, 256}


def test_a_value_that_keeps_raising_costs_only_its_row():
    class Broken:
        def __str__(self):
            raise ZeroDivisionError

    model, twin = StreamClassifier(budget=8), StreamClassifier(budget=8)
    serve(model, range(3)), serve(twin, range(3))
    with pytest.raises(ZeroDivisionError):
        model.learn_one({"n": Broken()}, "new")
    assert serve(model, range(3)) == serve(twin, range(3))


def test_an_interrupted_replay_changes_nothing(drawn):
    (x, y), replay = drawn(140), Replay(budget=16, delay=2)
    replay.feed(x[:120], y[:120])
    expected = copy.copy(replay).feed(x[120:], y[120:])
    for line in (30, 60, 90):
        with pytest.raises(KeyboardInterrupt), interrupt_at(line):
            replay.feed(x[120:], y[120:])
    np.testing.assert_array_equal(replay.feed(x[120:], y[120:]), expected)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize(("rows", "budget"), [(0, 16), (10, 16), (40, 16), (253, None)])
def test_a_copy_is_exact_and_independent(duplicate, rows, budget):
    def go_on(pool, stream, rows):
        answers = []
        for x, y in map(example, rows):
            answers += [pool.predict(["a"], [x]), stream.predict([x["n"], y]).tolist()]
            pool.learn(["a"], [x], [y]), stream.learn([x["n"], y], y)
        return answers

    pool, stream = StreamPool(budget=budget), CachedStream(budget=budget)
    pool.open("a")
    go_on(pool, stream, range(rows))
    copies = duplicate(pool), duplicate(stream)
    assert go_on(pool, stream, range(6)) == go_on(*copies, range(6))


@contextmanager
def torch_setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def test_the_hosts_settings_change_nothing_and_are_kept(tiny_checkpoint, drawn):
    x, y = drawn(140)

    def answers(checkpoint):
        model = StreamClassifier(checkpoint)
        found = serve(model, range(135)), Replay(checkpoint, delay=1).feed(x * 1e-300, y).tolist()
        X, labels = zip(*map(example, range(40)), strict=True)
        model.learn_many(frame := pd.DataFrame(X), labels)
        return found, model.predict_proba_many(frame).to_dict()

    usual, other = (tiny_checkpoint(window=13, recall=True) for _ in range(2))
    with (
        torch_setting(torch.set_default_dtype, torch.float64, torch.float32),
        torch_setting(torch.set_float32_matmul_precision, "medium", "highest"),
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.inference_mode(),
        np.errstate(all="raise"),
        warnings.catch_warnings(action="error"),
    ):
        found = answers(other)  # first, so that loading and tracing happen here too
        assert (torch.get_default_dtype(), torch.get_float32_matmul_precision()) == (torch.float64, "medium")
    assert found == answers(usual)


def test_a_torch_without_the_exporter_serves_eagerly(tiny_checkpoint, drawn, monkeypatch, caplog):
    monkeypatch.setattr(torch.onnx, "export", lambda model, arguments, file: None)  # it takes no `dynamo`
    stream, (x, y) = CachedStream(tiny_checkpoint("nanotabpfn", window=11)), drawn(36)
    for row, label in zip(x, y, strict=True):
        stream.learn(row, label)
    assert stream.predict(x[0]).sum() == pytest.approx(1)
    assert stream.runtime == "torch" and "eager torch" in caplog.text


FORK = """
import os, signal, torch
from tfmcache import StreamClassifier
torch.set_num_threads(2)
model = StreamClassifier(budget=8)
torch.ones(1_000_000).exp()
if os.fork() == 0:
    signal.alarm(60)
    model.learn_one(dict.fromkeys(range(300), 1.0), "a")
    os._exit(model.predict_one({}) != "a")
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_goes_on():
    subprocess.run([sys.executable, "-c", FORK], check=True)


def test_a_stream_computes_on_one_thread_and_leaves_the_hosts_count(drawn, monkeypatch):
    (x, y), replay, counts = drawn(12), Replay(budget=4096), set()

    def spy(owner, name, count):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.add((name, count(*given))) or function(*given))

    blas = ThreadpoolController().select(user_api="blas")
    spy(type(replay.setup.model), "refresh", lambda *_: torch.get_num_threads())
    spy(
        Learner,
        "read",
        lambda _, x, *rest: max(1 if len(x) == 1 else lib["num_threads"] for lib in blas.info()),
    )
    with torch_setting(torch.set_num_threads, 3, 1), blas.limit(limits=3):
        replay.feed(x, y), serve(StreamClassifier(), range(3))
        assert {torch.get_num_threads(), *(lib["num_threads"] for lib in blas.info())} == {3}
    assert counts == {("refresh", 1), ("read", 1)}
