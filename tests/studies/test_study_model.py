"""The package's own model as a study's learner."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream, load_stream
from tfmcache.evaluation.learners.registry import find_learner
from tfmcache.evaluation.prequential import prequential, task_of
from tfmcache.evaluation.studies import Study, run_study
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint, save_checkpoint
from tfmcache.models.config import ModelConfig, NanoTabPFNSize


def save_tiny(path, mask="sliding", seed=0):
    torch.manual_seed(seed)
    size = NanoTabPFNSize(layers=1, width=8, heads=1, hidden=8)
    save_checkpoint(build_model(ModelConfig("nanotabpfn", mask, window=16, nanotabpfn=size)), path, {})
    return str(path)


def answers(name, stream, delay=0, **options):
    learner = find_learner(name, options).build(task_of(stream, delay))
    return prequential(learner, stream, delay)["probabilities"]


@pytest.mark.parametrize("delay", [0, 5])
def test_replay_rows_and_dicts_give_the_same_answers(tmp_path, delay):
    stream, checkpoint = load_stream("sine", limit=60), save_tiny(tmp_path / "tiny.safetensors")
    replayed = answers("tfmcache", stream, delay, checkpoint=checkpoint)
    assert replayed[delay + 1 :].sum(1) == pytest.approx(1, abs=1e-5)
    for name in ("tfmcache_rows", "tfmcache_dicts"):
        np.testing.assert_allclose(answers(name, stream, delay, checkpoint=checkpoint), replayed, atol=2e-3)


@pytest.mark.parametrize("delay", [0, 5])
def test_a_regression_stream_gets_the_shipped_regressor(delay):
    stream, given = load_stream("val_arm", limit=60), {}
    for name in ("tfmcache", "tfmcache_dicts", "untrained"):
        given[name] = prequential(find_learner(name).build(task_of(stream, delay)), stream, delay)[
            "forecasts"
        ]
    np.testing.assert_allclose(
        given["tfmcache"][delay + 1 :], given["tfmcache_dicts"][delay + 1 :], atol=1e-2
    )
    assert np.isfinite(given["untrained"][delay + 1 :]).all()
    with pytest.raises(InputError, match="stream is for regression"):
        answers("tfmcache", stream, checkpoint="default")


@pytest.mark.parametrize("name", ["tfmcache", "tfmcache_rows", "tfmcache_dicts", "reencode", "selector"])
def test_the_device_reaches_the_model(name):
    with pytest.raises(InputError, match="cuda:99"):
        answers(name, load_stream("sine", limit=5), device="cuda:99")


def test_the_vote_on_representations_reads_the_models_rows(tiny_checkpoint):
    stream, checkpoint = load_stream("val_lattice", limit=60), str(tiny_checkpoint("nanotabicl"))
    stream = Stream("sides", np.sign(stream.x[:, :1] - 4.5), (stream.x[:, 0] > 4.5).astype(int))
    learner = find_learner("representation_vote", {"checkpoint": checkpoint}).build(task_of(stream))
    assert (prequential(learner, stream, delay=2)["probabilities"].argmax(1) == stream.y)[30:].mean() > 0.9
    assert learner.vote.x.shape[1] == 2 * 16  # summary tokens by width
    with pytest.raises(InputError, match="no module"):
        answers("representation_vote", stream, checkpoint=checkpoint, layer="absent")


def test_reencoding_serves_the_shipped_checkpoint():
    stream = load_stream("sine", limit=200)
    trace = prequential(find_learner("reencode").build(task_of(stream)), stream, queries=40)
    assert (trace["probabilities"].argmax(1) == stream.y)[120:].mean() > 0.7


def test_reencoding_serves_a_bidirectional_checkpoint(tmp_path):
    checkpoint = save_tiny(tmp_path / "tiny.safetensors", mask="bidirectional")
    probabilities = answers(
        "reencode", load_stream("sine", limit=30), checkpoint=checkpoint, memory="cure", budget=12
    )
    assert probabilities[1:].sum(1) == pytest.approx(1, abs=1e-5)
    assert probabilities[20:, 0].std() > 0


def test_fine_tuning_answers_only_after_its_prefix(tmp_path):
    stream, checkpoint = load_stream("sine", limit=150), save_tiny(tmp_path / "tiny.safetensors")
    tuned = answers("finetuned", stream, checkpoint=checkpoint, prefix=100, steps=2)
    assert not tuned[:100].any()
    assert tuned[100:].sum(1) == pytest.approx(1, abs=1e-5)
    assert not np.array_equal(tuned[100:], answers("tfmcache", stream, checkpoint=checkpoint)[100:])


def test_new_weights_under_the_same_name_run_again(tmp_path):
    def cells_after(seed):
        checkpoint = save_tiny(tmp_path / "tiny.safetensors", seed=seed)
        run_study(
            Study(["tfmcache", "majority"], ["sine"], checkpoint=checkpoint, limit=40, out=str(tmp_path)), "s"
        )
        return len(list(Path(tmp_path, "cells").iterdir()))

    assert [cells_after(seed) for seed in (0, 0, 1)] == [2, 2, 3]


def test_a_study_trains_each_of_its_models_once(tmp_path):
    size = "nanotabpfn={layers: 1, width: 8, heads: 1, hidden: 8}"
    shared = [
        "model=nanotabpfn",
        size,
        *["window=8", "rows=16", "batch=1", "validation_streams=1", "wandb_project=null"],
    ]
    models = {"longer": ["steps=4"], "shorter": ["steps=2"]}
    study = Study(["tfmcache", "majority"], ["sine", "val_sine"], models=models, train=shared, limit=120)
    table = run_study(replace(study, out=str(tmp_path)), "s")
    trained = {
        load_checkpoint(path).training["metrics"]["step"]: path for path in tmp_path.glob("models/*/model.s*")
    }
    assert trained.keys() == {2, 4}
    alone = run_study(
        Study(["tfmcache"], ["sine"], checkpoint=str(trained[2]), limit=120, out=str(tmp_path)), "s"
    )
    losses = table.query("metric == 'log_loss' and stream == 'sine'").value.tolist()
    assert len(set(losses)) == 3 and losses[1] == alone.query("metric == 'log_loss'").value.item()
