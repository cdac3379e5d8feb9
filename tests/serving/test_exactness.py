"""The cache, the replay and a masked pass over the whole stream are one computation."""

import numpy as np
import pytest
import torch

from tfmcache.errors import InputError
from tfmcache.models import passes, scaling
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.state import empty_state
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay
from tfmcache.serving.stream import CachedStream

FAMILIES = ["nanotabstream", "nanotabpfn", "nanotabicl"]


def row_by_row(stream, x, y, delay=0):
    answers, newest = np.zeros((len(y), y.max() + 1)), -1
    for row in range(len(y)):
        answer = stream.predict(x[row], row - newest - 1)
        answers[row, : len(answer)] = answer
        if row >= delay and y[row - delay] >= 0:
            newest = row - delay
            stream.learn(x[newest], y[newest])
    return answers


def in_chunks(replay, x, y, size):
    parts = [
        replay.feed(x[start : start + size], y[start : start + size]) for start in range(0, len(y), size)
    ]
    return np.concatenate([np.pad(part, ((0, 0), (0, y.max() + 1 - part.shape[1]))) for part in parts])


@torch.no_grad()
def masked_pass(checkpoint, x, y):
    """As in training: the whole stream at once, from an empty state."""
    model, classes = load_checkpoint(checkpoint).model, y.max() + 1
    slots = model.class_slots(int(classes))
    state = empty_state(model.layout(x.shape[1], slots, model.config.window), 1)
    cells, _ = scaling.scale_and_learn(torch.tensor(x)[None], state)
    logits = passes.advance(model, state, cells, torch.eye(slots)[y][None])
    return logits[0, :, :classes].softmax(-1).numpy()


@pytest.mark.parametrize("mask", ["causal", "sliding"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_path_agrees_after_several_wraps(tiny_checkpoint, drawn, family, mask):
    checkpoint = tiny_checkpoint(family, mask, window=24, recency_bias=mask == "causal")
    x, y = drawn(130)
    x[::7, 1] = np.nan
    eager = row_by_row(CachedStream(checkpoint, fast=False), x, y)
    assert eager[30:].std(0).min() > 1e-3
    np.testing.assert_allclose(row_by_row(CachedStream(checkpoint), x, y), eager, atol=1e-4)
    np.testing.assert_allclose(in_chunks(Replay(checkpoint), x, y, 37), eager, atol=1e-4)
    np.testing.assert_allclose(masked_pass(checkpoint, x, y)[1:], eager[1:], atol=1e-4)


def test_the_shipped_model_agrees_with_itself_over_three_wraps(drawn):
    x, y = drawn(6400, columns=6, seed=5)
    np.testing.assert_allclose(row_by_row(CachedStream(), x, y), Replay().feed(x, y), atol=1e-4)


@pytest.mark.parametrize("delay", [0, 1, 45])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_late_and_missing_labels_replay_as_they_are_served(tiny_checkpoint, drawn, family, delay):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(200)
    y[:3], y[20::9], y[100:150] = -1, -1, -1
    served = row_by_row(CachedStream(checkpoint), x, y, delay)
    np.testing.assert_allclose(in_chunks(Replay(checkpoint, delay=delay), x, y, 37), served, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prediction_ignores_its_own_label_and_later_rows(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(100)
    reference = Replay(checkpoint).feed(x, y)
    for row in (0, 1, 40, 67):
        other_x, other_y = x.copy(), y.copy()
        other_x[row + 1 :], other_y[row:] = 1e6 - x[row + 1 :], (y[row:] + 1) % 3
        changed = Replay(checkpoint).feed(other_x, other_y)
        np.testing.assert_array_equal(changed[: row + 1], reference[: row + 1])
        assert not np.allclose(changed[row + 1 :], reference[row + 1 :])


def test_coin_flips_score_a_half():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(4000, 5)), random.integers(2, size=4000)
    assert (Replay().feed(x, y).argmax(1) == y).mean() == pytest.approx(0.5, abs=0.03)


def test_room_for_more_columns_and_classes_changes_nothing(drawn):
    x, y = drawn(300, columns=5, classes=2)
    x[:150, 3:], y[200::5], y[250::7] = np.nan, 2, 4
    replay = Replay(budget=100)
    growing = np.concatenate(
        [np.pad(replay.feed(x[:150, :3], y[:150]), ((0, 0), (0, 3))), replay.feed(x[150:], y[150:])]
    )
    np.testing.assert_allclose(growing, Replay(budget=100).feed(x, y), atol=1e-4)


def test_row_ten_billion_is_as_exact_as_the_first_wrap(drawn):
    x, y = drawn(1400)
    young, old = Replay(budget=256), Replay(budget=256)
    young.feed(x[:1024], y[:1024]), old.feed(x[:1024], y[:1024])
    for name in ("written", "refreshed_at"):
        old.state[name] = old.state[name] + 256 * 40_000_000
    np.testing.assert_array_equal(old.feed(x[1024:], y[1024:]), young.feed(x[1024:], y[1024:]))


@pytest.mark.parametrize(("budget", "rows"), [(1, 1), (10, 10), (None, 24), (500, 24)])
def test_the_cache_holds_the_smaller_of_budget_and_window_and_never_grows(
    tiny_checkpoint, drawn, budget, rows
):
    stream, (x, y) = CachedStream(tiny_checkpoint(), budget, fast=False), drawn(60, classes=2)
    stream.learn(x[0], 1)
    before = {name: (tensor.data_ptr(), tensor.shape) for name, tensor in stream.cache.bank.state.items()}
    assert np.isfinite(row_by_row(stream, x, y)).all()
    assert before == {
        name: (tensor.data_ptr(), tensor.shape) for name, tensor in stream.cache.bank.state.items()
    }
    assert before["long_keys"][1][1] == rows


def test_a_row_is_encoded_once(drawn):
    stream, (x, y) = CachedStream(budget=16, fast=False), drawn(20, classes=2)
    stream.learn(x[0], 1)
    calls = []
    with stream.pool.setup.model.register_forward_hook(lambda *_: calls.append(1)):
        row_by_row(stream, x, y)
    assert len(calls) == len(y)


@pytest.mark.parametrize("family", FAMILIES)
def test_reencoding_equals_the_cache_until_a_row_is_evicted(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(21)
    reencoded = InContextClassifier(checkpoint).fit(x[:20], y[:20]).predict_proba(x[20:])
    np.testing.assert_allclose(reencoded[0], Replay(checkpoint).feed(x, y)[20], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"model": family, "mask": "bidirectional"} for family in FAMILIES]
    + [{"model": "nanotabicl", "inducing": 4}],
)
def test_models_that_pool_their_context_reencode_but_refuse_a_cache(tiny_checkpoint, drawn, options):
    checkpoint, (x, y) = tiny_checkpoint(**options), drawn(40)
    model = InContextClassifier(checkpoint).fit(x[:30], y[:30])
    np.testing.assert_allclose(model.predict_proba(x[30:])[:1], model.predict_proba(x[30:31]), atol=1e-5)
    with pytest.raises(InputError, match="cannot be cached"):
        CachedStream(checkpoint)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_graphs_agree_with_the_cpu(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(130)
    on_cpu = Replay(checkpoint, device="cpu").feed(x, y)
    np.testing.assert_allclose(row_by_row(CachedStream(checkpoint, device="cuda"), x, y), on_cpu, atol=1e-3)
    np.testing.assert_allclose(Replay(checkpoint, device="cuda").feed(x, y), on_cpu, atol=1e-3)
