"""The cache, the replay and a masked pass over the whole stream are one computation."""

import numpy as np
import pytest
import torch

from tfmcache.errors import InputError
from tfmcache.models import FAMILIES, passes, scaling
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.masks import MASKS, Mask
from tfmcache.models.memory import ChunkMemory, Memory
from tfmcache.models.schedule import Queries
from tfmcache.models.state import Field, empty_state
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay
from tfmcache.serving.stream import CachedStream

CACHEABLE = [name for name, mask in MASKS.items() if mask(24).cacheable]


class Dilated(Mask):
    """A researcher's mask, which hides even the previous row."""

    def visible(self, ages):
        return (ages > 0) & (ages % 3 == 0) & (ages <= 2 * self.window)


class Peeking(Mask):
    def visible(self, ages):
        return (ages >= 0) & (ages <= self.window)


class OlderHalf(Mask):
    def visible(self, ages):
        return (ages > 0) & (ages > ages.median())


class Forgetful(Dilated):
    def rows_held(self, rows):
        return min(rows, self.window)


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
    state = empty_state(model.layout(x.shape[1], slots, model.mask.default_budget), 1)
    cells, _ = scaling.scale_and_learn(torch.tensor(x)[None], state)
    logits = passes.advance(model, state, cells, torch.eye(slots)[y][None])
    return logits[0, :, :classes].softmax(-1).numpy()


@pytest.mark.parametrize("mask", [*CACHEABLE, "dilated"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_path_agrees_after_several_wraps(tiny_checkpoint, drawn, monkeypatch, family, mask):
    monkeypatch.setitem(MASKS, "dilated", Dilated)
    checkpoint = tiny_checkpoint(family, mask, window=24, recency_bias=mask != "sliding")
    x, y = drawn(130)
    x[::7, 1] = np.nan
    eager = row_by_row(CachedStream(checkpoint, fast=False), x, y)
    assert eager[30:].std(0).min() > 1e-3
    np.testing.assert_allclose(row_by_row(fast := CachedStream(checkpoint), x, y), eager, atol=1e-4)
    assert fast.runtime == "onnxruntime"
    first = fast.setup.model.mask.nearest  # with nothing to read, a row spreads its answer over every slot
    np.testing.assert_allclose(in_chunks(Replay(checkpoint), x, y, 37)[first:], eager[first:], atol=1e-4)
    np.testing.assert_allclose(masked_pass(checkpoint, x, y)[first:], eager[first:], atol=1e-4)


@pytest.mark.parametrize(
    ("mask", "seen"),
    [
        (MASKS["sliding"], [16, 17, 18, 19, 20]),
        (MASKS["sinks"], [1, 2, 3, 4, 16, 17, 18, 19, 20]),
        (Dilated, [12, 15, 18]),
    ],
)
def test_row_21_reads_what_its_mask_says(mask, seen):
    mask, numbers = mask(window=5), torch.arange(1.0, 22)[None, :, None]
    state = empty_state({"ring": Field(mask.default_budget, {"number": 1})}, 1)

    def read(memory):
        return sorted(
            memory.read("ring", lambda labels: labels)[0, memory.bias("ring")[0, -1] == 0, 0].tolist()
        )

    assert read(ChunkMemory(state, mask, numbers)) == seen
    for chunk in numbers[:, :20].split([2, 11, 7], 1):
        read(memory := ChunkMemory(state, mask, chunk))
        memory.commit()
    assert read(Memory(state, mask)) == read(ChunkMemory(state, mask, numbers[:, 20:])) == seen
    assert torch.equal(mask.numbers(state["written"], mask.default_budget) + 1, state["ring"][..., 0].long())


@pytest.mark.parametrize("mask", [Peeking, OlderHalf, Forgetful])
def test_a_mask_that_the_cache_cannot_honour_is_refused(tiny_checkpoint, monkeypatch, mask):
    monkeypatch.setitem(MASKS, "new", mask)
    with pytest.raises(InputError, match=r"has the mask new, which .* cannot be cached"):
        Replay(tiny_checkpoint(mask="new"))


def test_results_do_not_depend_on_how_the_rings_grow(drawn, monkeypatch):
    x, y = drawn(150)
    growing = row_by_row(CachedStream(budget=100), x, y)
    monkeypatch.setattr("tfmcache.serving.setup.FIRST_RING_ROWS", 100)
    np.testing.assert_allclose(row_by_row(CachedStream(budget=100), x, y), growing, atol=1e-4)


def test_a_replay_goes_on_live(drawn):
    (x, y), replay = drawn(60), Replay(budget=100)
    replay.feed(x[:20], y[:20])
    served = row_by_row(replay.live(fast=False), x[20:], y[20:])
    np.testing.assert_allclose(served, replay.feed(x[20:], y[20:]), atol=1e-4)


def test_the_shipped_model_agrees_with_itself_over_three_wraps(drawn):
    x, y = drawn(6400, columns=6, seed=5)
    np.testing.assert_allclose(row_by_row(CachedStream(), x, y), Replay().feed(x, y), atol=1e-4)


@pytest.mark.parametrize("delay", [0, 1, 45])
@pytest.mark.parametrize("kind", ["nanotabstream", "nanotabpfn", "late_records"])
def test_late_and_missing_labels_replay_as_they_are_served(tiny_checkpoint, drawn, kind, delay):
    checkpoint = tiny_checkpoint(late_records=True) if kind == "late_records" else tiny_checkpoint(kind)
    x, y = drawn(200, classes=2)
    y[70::11] = 3  # a class that had no room when its row was predicted
    y[:3], y[20::9], y[100:150] = -1, -1, -1
    served = row_by_row(CachedStream(checkpoint), x, y, delay)
    np.testing.assert_allclose(in_chunks(Replay(checkpoint, delay=delay), x, y, 37), served, atol=1e-4)


@pytest.mark.parametrize("delay", [3, 20])
def test_records_are_kept_at_the_real_delay_on_every_path(tiny_checkpoint, drawn, delay):
    checkpoint, (x, y) = tiny_checkpoint(late_records=True), drawn(90, classes=2)
    x = np.sign(x[:, :2])  # equal rows wait at the same time
    replayed = Replay(checkpoint, delay=delay).feed(x, y)
    np.testing.assert_allclose(
        row_by_row(CachedStream(checkpoint, fast=False), x, y, delay), replayed, atol=1e-4
    )
    assert abs(replayed - Replay(tiny_checkpoint(), delay=delay).feed(x, y)).max() > 0.01

    # As in training, where the first rows are learned without having been asked about.
    model, rows, labels = load_checkpoint(checkpoint).model, torch.tensor(x)[None], torch.eye(2)[y][None]
    turn = torch.cat([torch.zeros(1).long(), torch.arange(delay + 1, 90)])
    position = (turn - delay).relu()
    asked = Queries(rows[:, turn], position, (turn - position).float()[None, :, None], labels[:, turn], turn)
    state = empty_state(model.layout(2, 2, 24), 1)
    cells, asked = scaling.scale_and_learn(rows[:, :-delay], state, asked)
    logits = passes.advance(model, state, cells, labels[:, :-delay], asked)
    np.testing.assert_allclose(logits[0, 1:].softmax(-1), replayed[delay + 1 :], atol=1e-4)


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


@pytest.mark.parametrize(("budget", "rows"), [(1, 1), (10, 10), (None, 24)])
def test_the_cache_holds_its_budget_and_then_never_grows(tiny_checkpoint, drawn, budget, rows):
    stream, (x, y) = CachedStream(tiny_checkpoint(), budget, fast=False), drawn(60, classes=2)
    row_by_row(stream, x[:20], y[:20])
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
    with stream.setup.model.register_forward_hook(lambda *_: calls.append(1)):
        row_by_row(stream, x, y)
    assert len(calls) == len(y)


@pytest.mark.parametrize("family", FAMILIES)
def test_reencoding_equals_the_cache_until_a_row_is_evicted(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(21)
    reencoded = InContextClassifier(checkpoint).fit(x[:20], y[:20]).predict_proba(x[20:])
    np.testing.assert_allclose(reencoded[0], Replay(checkpoint).feed(x, y)[20], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"model": family, "mask": mask} for family in FAMILIES for mask in MASKS if mask not in CACHEABLE]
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
