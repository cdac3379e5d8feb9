from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from tfmcache.errors import InputError
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint, save_checkpoint
from tfmcache.models.config import ModelConfig, NanoTabStreamConfig
from tfmcache.models.nanotabstream.regression import Design, fit_softmax
from tfmcache.models.products import FEWEST_TERMS, product
from tfmcache.serving.replay import Replay
from tfmcache.serving.stream import CachedStream

OF_THE_MEMORY = ["hedge", "bins_beside_memory"]
SWITCHES = [f.name for f in fields(NanoTabStreamConfig) if f.default is True and f.name not in OF_THE_MEMORY]
# What each switch removes from the state: a field, or a part of one. The others hold weights only.
REMOVES = {
    "changes": {"lags/squares", "recent_keys/step", "history/deviation", "coefficients/step"},
    "last_labels": {"lags/labels", "recent_keys/last_label", "history/last_label"},
    "probe": {"probe_keys", "probe_values", "long_keys/traits"},
    "drift_trust": {"long_keys/beliefs"},
    "pair_evidence": {"conditions", "conditional_gain"},
    "conditional_gains": {"conditions", "conditional_gain"},
    "linear_fit": {"coefficients/linear", "long_keys/linear_fit", "history/linear"},
    "additive_fit": {"coefficients/bins", "long_keys/additive_fit", "long_values/fit"},
    "temporal_fit": {"coefficients/step", "recent_keys/temporal_fit", "history/step"},
    "surprise": {"surprises"},
    "long_votes": {"long_keys/clock", "long_keys/bins", "refreshed_at"},
    "key_bins": {"long_keys/bins", "bin_table/contrast"},
    "recent_votes": {"recent_keys", "recent_values"},
    "corrected_votes": {"long_values/fit", "recent_values/fit"},
    "records": {"records"},
}
VARIANTS = {name: {name: False} for name in SWITCHES} | {
    "one expert": dict.fromkeys(SWITCHES, False) | {"class_shares": True},
    "votes alone": dict.fromkeys(SWITCHES, False) | {"long_votes": True, "recent_votes": True},
    "late records": {"late_records": True, "break_ties": True},
    "kernel fit": {"kernel_fit": True, "landmarks": 6, "top_columns": 2, "break_ties": True},
    "kernel fit alone": dict.fromkeys(SWITCHES, False) | {"kernel_fit": True},
    "robust fits": {"robust_fits": True, "kernel_fit": True, "top_columns": 3, "break_ties": True},
    "bins without a memory": {"recall": True, "bins_beside_memory": False},
    "few binned columns": {"binned_columns": 2, "linear_fit": False},
    "other sizes": {"bins": 5, "top_columns": 2, "horizons": [4, 9], "lag_rows": 5, "recent_rows": 7},
}


def model_with(window=24, **options):
    torch.manual_seed(0)
    return build_model(ModelConfig(window=window, nanotabstream=NanoTabStreamConfig(**options)))


def saved(model, folder):
    save_checkpoint(model, path := folder / "model.safetensors", {})
    return path


def row_by_row(checkpoint, x, y):
    stream, served = CachedStream(checkpoint), np.zeros((len(y), y.max() + 1))
    for row in range(len(y)):
        answer = stream.predict(x[row], 0)
        served[row, : len(answer)] = answer
        stream.learn(x[row], y[row])
    assert stream.runtime != "torch"  # a step that cannot be traced would fall back to that
    return served


def state_names(model):
    layout = model.layout(4, 4, 24)
    return {*layout, *(f"{name}/{part}" for name, field in layout.items() for part in field.widths)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_replays_as_it_is_served(variant, drawn, tmp_path):
    checkpoint, (x, y) = saved(model_with(**VARIANTS[variant]), tmp_path), drawn(60)
    x[::7, 1] = np.nan
    served = row_by_row(checkpoint, x, y)
    assert served[30:].std(0).min() > 1e-3
    np.testing.assert_allclose(Replay(checkpoint).feed(x, y), served, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_stage_that_is_off_leaves_no_state_and_no_weights(switch):
    full, reduced = model_with(), model_with(**{switch: False})
    assert REMOVES.get(switch, set()) <= state_names(full) - state_names(reduced)
    assert sum(p.numel() for p in reduced.parameters()) < sum(p.numel() for p in full.parameters())


def test_the_stages_of_the_long_memory_leave_no_state_when_off():
    full = state_names(model_with(recall=True, recalled_votes=True))
    assert "hedges" in full - state_names(model_with(recall=True, recalled_votes=True, hedge=False))
    assert {"long_keys/concept", "recent_values/concept"} <= full - state_names(model_with(recall=True))
    assert state_names(model_with(recalled_votes=True)) == state_names(model_with())


def test_the_kernel_fit_learns_what_no_sum_of_columns_can(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 2))
    y, off = (x[:, 0] * x[:, 1] > 0).astype(int), dict.fromkeys(SWITCHES, False)
    accuracy = {}
    for fit in ("kernel_fit", "additive_fit"):
        answers = Replay(saved(model_with(512, **off | {fit: True}), tmp_path)).feed(x, y)
        accuracy[fit] = (answers.argmax(1) == y)[200:].mean()
    assert accuracy["kernel_fit"] > 0.9 and accuracy["additive_fit"] < 0.65


def test_a_robust_fit_finds_a_border_through_random_labels_and_knows_their_share(tmp_path):
    random, off = np.random.default_rng(0), dict.fromkeys(SWITCHES, False) | {"linear_fit": True}
    x = random.uniform(-1, 1, (3000, 6))
    clean = x @ random.normal(size=6) > 0.2
    y, errors = (clean ^ (random.random(3000) < 0.15)).astype(int), {}
    for is_robust in (False, True):
        answers = Replay(saved(model_with(1000, **off, robust_fits=is_robust), tmp_path)).feed(x, y)[1000:]
        errors[is_robust] = (answers.argmax(1) != clean[1000:]).mean()
    assert errors[True] < 0.8 * errors[False]
    assert answers.max(1).mean() == pytest.approx((answers.argmax(1) == y[1000:]).mean(), abs=0.04)


def test_only_a_stream_without_a_long_memory_has_key_bins(tmp_path):
    checkpoint = saved(model_with(recall=True, bins_beside_memory=False), tmp_path)
    parts = [Replay(checkpoint, budget).layout["long_keys"].widths for budget in (24, 25)]
    assert parts[0].keys() - parts[1].keys() == {"bins"}


@pytest.mark.parametrize("event", ["nothing", "drift", "class", "column"])
def test_a_refresh_waits_until_something_changes(event, tmp_path):
    random, start = np.random.default_rng(0), 1024
    x = random.normal(size=(start + 128, 3))
    y, x[:, 2] = (x[:, 0] > 0).astype(int), np.nan
    x[start:, 0] *= 3  # easier rows, so that chance raises no alarm
    if event == "drift":
        y[-20:] ^= 1
    elif event == "class":
        y[-1] = 2
    elif event == "column":
        x[-1, 2] = 1
    checkpoint = saved(model_with(start, longest_wait=256), tmp_path)
    (replay := Replay(checkpoint)).feed(x[:start], y[:start])
    live, expected = replay.live(), replay.feed(x[start:], y[start:])
    for row, label, answer in zip(x[start:], y[start:], expected, strict=True):
        np.testing.assert_allclose(live.predict(row, 0), answer[:2], atol=1e-4)
        live.learn(row, label)
    for state in (replay.state, live.banks.tensors(live.cache)):
        assert state["refreshed_at"].item() == (start if event == "nothing" else len(y))
    replay.feed(x[:128], y[:128])
    assert replay.state["refreshed_at"].item() == start + 256


@pytest.mark.parametrize("streams", [(1, 1), (1, 3), (3, 3)])
def test_large_products_are_plain_ones(streams):
    first, second = torch.randn(streams[0], 64, 64), torch.randn(streams[1], FEWEST_TERMS // 64**2, 64).mT
    for right in (second, second.contiguous()):
        torch.testing.assert_close(product(first, right), first @ right, atol=1e-4, rtol=0)


def test_a_model_with_no_expert_is_refused():
    with pytest.raises(InputError, match="at least one expert"):
        model_with(**dict.fromkeys(SWITCHES, False))


def test_bins_need_not_be_stored_for_the_summary_to_find_them(drawn, tmp_path):
    shipped, (x, y) = load_checkpoint("window-only").model, drawn(256)
    x[::7, 1] = np.nan
    tables = []
    for key_bins in (True, False):
        model = model_with(256, key_bins=key_bins)
        model.start_from(shipped)
        (replay := Replay(saved(model, tmp_path))).feed(x, y)
        tables.append(replay.state["coefficients"])
    torch.testing.assert_close(*tables, atol=1e-3, rtol=0)


def test_new_inputs_and_wider_layers_start_with_no_effect(drawn, tmp_path):
    small, (x, y) = model_with(surprise=False, conditional_gains=False), drawn(60)
    expected = Replay(saved(small, tmp_path)).feed(x, y)
    large = model_with(row_width=120, cell_width=40)
    large.start_from(small)
    np.testing.assert_allclose(Replay(saved(large, tmp_path)).feed(x, y), expected, atol=1e-4)


def test_experts_keep_their_weights_when_others_leave():
    shipped = load_checkpoint("window-only").model
    fewer = build_model(replace(shipped.config, nanotabstream=replace(shipped.stages, long_votes=False)))
    fewer.start_from(shipped)
    gone, kept = 3 * shipped.stages.long_heads, sum(fewer.mixer.experts.values())
    assert torch.equal(fewer.mixer.gates.weight[:kept], shipped.mixer.gates.weight[gone : gone + kept])


def test_the_solver_reaches_the_optimum_of_a_reference():
    random = np.random.default_rng(0)
    x, weights, penalty = random.normal(size=(300, 5)), random.uniform(0.2, 2, 300), 2.0
    y = (x @ random.normal(size=(5, 3)) + random.gumbel(size=(300, 3))).argmax(1)
    reference = LogisticRegression(C=1 / penalty, tol=1e-8).fit(x, y, weights).predict_proba(x)

    features = torch.tensor(np.c_[np.ones(300), x].T).float()[None]
    labels = torch.eye(4)[y].T[None]  # with a class that no row has
    design = Design([features[:, :3], features], torch.tensor([[1e-3, 1, 1, 1e-3, *[penalty] * 5]]))
    for steps, error in ((5, 0.05), (40, 1e-3)):
        found, answers = fit_softmax(
            design, labels, torch.tensor(weights).float().expand(1, 2, -1), torch.ones(steps)
        )
        for probabilities in (answers[0, 1, :3], (found[..., 3:] @ features)[0, :3].softmax(0)):
            np.testing.assert_allclose(probabilities.T, reference, atol=error)


def test_rounding_does_not_choose_among_equally_useless_columns(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 30)), random.integers(5, size=100)
    model = model_with(2048, break_ties=True)
    model.start_from(load_checkpoint("window-only").model)
    checkpoint = saved(model, tmp_path)
    np.testing.assert_allclose(Replay(checkpoint).feed(x, y), row_by_row(checkpoint, x, y), atol=1e-4)


def test_only_the_first_columns_have_bins_in_the_keys_whatever_the_padding(tmp_path, drawn):
    model, (x, y) = model_with(binned_columns=3), drawn(60, columns=2)
    assert [model.layout(n, 2, 24)["long_keys"].widths["bins"] for n in (2, 3, 9)] == [16, 24, 24]
    assert model_with().layout(1024, 2, 24)["long_keys"].widths["bins"] == 1024 * 8  # as format 1 stored them
    checkpoint, padded = saved(model, tmp_path), np.pad(x, ((0, 0), (0, 7)), constant_values=np.nan)
    np.testing.assert_allclose(Replay(checkpoint).feed(padded, y), Replay(checkpoint).feed(x, y), atol=1e-4)
