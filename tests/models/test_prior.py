import pytest
import torch

import priors
from priors.drift import DRIFTS


def test_the_seed_decides_the_streams_and_the_global_generator_is_untouched():
    before = torch.get_rng_state()
    first, again, other = (priors.sample(6, 64, 5, 4, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.x.nan_to_num(), again.x.nan_to_num()) and torch.equal(first.y, again.y)
    assert not torch.equal(first.y, other.y)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(("columns", "classes"), [(1, 2), (128, 8), (7, 100)])
def test_shapes_and_ranges(columns, classes):
    streams = priors.sample(12, 100, columns, classes, seed=0)
    assert streams.x.shape == (12, 100, columns) and not streams.x.isinf().any()
    assert streams.y.min() >= 0 and streams.y.max() < classes


@pytest.mark.parametrize("name", DRIFTS)
def test_each_drift_kind_can_be_selected_and_only_stationary_keeps_its_concept(name):
    assert set(priors.sample(5, 50, 2, seed=0, drifts=[name]).drift.tolist()) == {list(DRIFTS).index(name)}
    weights = DRIFTS[name].schedule(20, 500)
    assert torch.allclose(weights.sum(-1), torch.ones(20, 500))
    assert ((weights.std(1).sum(-1) > 0) == (name != "stationary")).all()


def test_it_covers_what_real_streams_have():
    x, y, *_ = priors.sample(120, 400, 6, 4, seed=0)
    repeats = (y[:, 1:] == y[:, :-1]).float().mean(1)
    chance = torch.nn.functional.one_hot(y).float().mean(1).square().sum(-1)
    z = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
    assert (repeats > chance + 0.4).any(), "runs of one label"
    assert (repeats < chance - 0.15).any(), "cyclic labels"
    assert ((z[:, 1:] * z[:, :-1]).mean(1) > 0.9).any(), "temporal features"
    assert x.isnan().any(), "missing values"
    assert (z.abs() > 10).any(), "heavy tails"
    assert any(2 < len(column.unique()) < 8 for column in x[:, :, 0]), "nominal columns"


def test_numeric_targets_are_finite_and_of_many_kinds():
    y = priors.sample(200, 600, 5, classes=0, seed=0, temporal_share=0.5).y
    assert y.dtype == torch.float64 and y.isfinite().all()
    z = (y - y.mean(1, keepdim=True)) / (y.std(1, keepdim=True) + 1e-12)
    kinds = {
        "counts": ((y == y.round()) & (y >= 0)).all(1),
        "skewed": z.pow(3).mean(1) > 1.5,
        "lingering": (z[:, 1:] * z[:, :-1]).mean(1) > 0.8,
        "independent": (z[:, 1:] * z[:, :-1]).mean(1).abs() < 0.1,
        "shifted": (z[:, :100].mean(1) - z[:, -100:].mean(1)).abs() > 1.5,
    }
    assert all(found.sum() >= 8 for found in kinds.values()), {k: int(v.sum()) for k, v in kinds.items()}
