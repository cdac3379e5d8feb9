import csv
import json
import runpy
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import torch

from priors.drift import DRIFTS
from tfmcache.errors import InputError
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint, save_checkpoint
from tfmcache.models.config import FAMILIES, NanoTabStreamConfig
from tfmcache.serving.replay import Replay
from tfmcache.training.batches import draw_batch, predict_batch
from tfmcache.training.config import load_config
from tfmcache.training.module import Pretraining
from tfmcache.training.run import main, run_name, train
from tfmcache.training.validation import score_streams, summarise

ROOT = Path(__file__).parents[2]
TINY = [
    "window=32",
    "rows=32",
    "history=32",
    "batch=2",
    "validation_streams=1",
    "prior.max_columns=3",
    "prior.max_classes=4",
    "device=cpu",
    "warmup_steps=1",
    "wandb_project=None",
    "nanotabpfn.width=16",
    "nanotabpfn.layers=1",
    "nanotabicl.width=16",
    "nanotabicl.context_blocks=1",
]


def weights(path):
    return torch.cat([value.flatten() for value in load_checkpoint(path).model.state_dict().values()])


@pytest.mark.parametrize("mask", ["bidirectional", "causal", "sliding"])
@pytest.mark.parametrize("family", ["nanotabstream", "nanotabpfn", "nanotabicl"])
def test_every_family_trains_under_every_mask(tmp_path, family, mask):
    path = train(
        [*TINY, f"model={family}", f"mask={mask}", "steps=2", "prior.delay_share=0.5", f"out={tmp_path}"]
    )
    checkpoint = load_checkpoint(path)
    torch.manual_seed(0)
    initial = torch.cat(
        [value.flatten() for value in build_model(checkpoint.model.config).state_dict().values()]
    )
    assert weights(path).isfinite().all() and 0 < (weights(path) - initial).abs().max() < 0.1
    (row,) = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    protocol = "val_split" if mask == "bidirectional" else "val"
    assert all(0 <= float(row[f"{protocol}/accuracy_{drift}"]) <= 1 for drift in DRIFTS)


@pytest.mark.parametrize(
    "choice", ["optimizer=schedulefree", "optimizer=adamw", "optimizer=muon", "model=nanotabstream"]
)
def test_training_lowers_the_validation_loss(tmp_path, choice):
    options = [choice, "lr=3e-3", "batch=16", "validation_streams=16"]
    short, long = (
        train([*TINY, *options, f"steps={steps}", f"out={tmp_path / str(steps)}"]) for steps in (1, 40)
    )
    losses = [load_checkpoint(path).training["metrics"]["val/loss"] for path in (short, long)]
    assert losses[1] < losses[0]


def test_a_killed_run_leaves_a_whole_checkpoint_and_resumes_to_the_same_weights(tmp_path):
    options = [*TINY, "model=nanotabpfn", "save_every=1"]
    killed = [*options, f"out={tmp_path / 'killed'}"]
    with subprocess.Popen([sys.executable, ROOT / "train.py", *killed, "steps=100000"]) as process:
        while process.poll() is None and not (tmp_path / "killed" / "resume.ckpt").exists():
            time.sleep(0.05)
        process.kill()
    steps = load_checkpoint(tmp_path / "killed" / "model.safetensors").training["metrics"]["step"] + 3
    resumed = train([*killed, f"steps={steps}"])
    straight = train([*options, f"out={tmp_path / 'straight'}", f"steps={steps}"])
    torch.testing.assert_close(weights(resumed), weights(straight), atol=1e-4, rtol=0)
    assert pd.read_csv(resumed.with_name("metrics.csv"))["step"].tolist() == list(range(1, steps + 1))
    finished = resumed.read_bytes()
    assert train([*killed, f"steps={steps}"]).read_bytes() == finished


def test_two_processes_train_on_different_data(tmp_path):
    options = [*TINY, "steps=3", "optimizer=adamw"]
    command = [sys.executable, ROOT / "train.py", *options, "devices=2", f"out={tmp_path / 'two'}"]
    subprocess.run(command, check=True, timeout=200)
    two, one = tmp_path / "two" / "model.safetensors", train([*options, f"out={tmp_path / 'one'}"])
    assert load_checkpoint(two).training["hardware"]["devices"] == 2
    # The same data on both ranks would average to the gradient of one.
    assert (weights(two) - weights(one)).abs().mean() > 1e-4


def test_minutes_bound_a_run_and_wandb_logs_offline_without_a_login(tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "WANDB_ERROR_REPORTING": "false"}
    command = [
        sys.executable,
        ROOT / "train.py",
        *TINY,
        "wandb_project=test",
        "minutes=0.01",
        f"out={tmp_path}",
    ]
    subprocess.run(command, check=True, timeout=200, env=environment, stdin=subprocess.DEVNULL)
    assert list((tmp_path / "wandb").glob("offline-run-*"))
    assert load_checkpoint(tmp_path / "model.safetensors").training["metrics"]["minutes"] >= 0.01


def test_another_run_is_never_overwritten(tmp_path):
    train([*TINY, "steps=1", f"out={tmp_path}"])
    with pytest.raises(InputError, match="another window"):
        train([*TINY, "window=16", "steps=1", f"out={tmp_path}"])


def test_a_shorter_run_never_gets_a_longer_one_s_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long, short = (train([*TINY, f"steps={steps}"]) for steps in (4, 2))
    assert [load_checkpoint(path).training["metrics"]["step"] for path in (long, short)] == [4, 2]
    with pytest.raises(InputError, match="4 steps, more than asked"):
        train([*TINY, "steps=2", f"out={long.parent}"])


def test_a_run_is_known_by_the_content_of_its_start(tmp_path):
    start, names = tmp_path / "start.safetensors", set()
    for seed in (0, 1):
        torch.manual_seed(seed)
        save_checkpoint(build_model(load_config(TINY)), start, {})
        names.add(run_name(load_config([*TINY, f"init={start}"])))
    assert len(names) == 2


def test_a_finished_run_logs_its_results_again(tmp_path, monkeypatch):
    runs = [MagicMock(), MagicMock()]
    for run in runs:
        monkeypatch.setattr("tfmcache.training.run.start_run", lambda *_, run=run: run)
        train([*TINY, "steps=2", f"out={tmp_path}"])
    assert "val/accuracy" in runs[0].log.call_args.args[0]
    assert runs[1].log.call_args_list == runs[0].log.call_args_list


def test_a_workers_gradient_makes_the_same_step(tmp_path):
    arguments = [*TINY, "model=nanotabstream", "steps=1", "optimizer=adamw", "validation_streams=0"]
    alone = train([*arguments, f"out={tmp_path / 'alone'}"])
    helped = train([*arguments, "workers=1", "stale_gradients=true", f"out={tmp_path / 'helped'}"])
    start = Pretraining(load_config(arguments)).model.state_dict()
    moved = weights(alone) - torch.cat([value.flatten() for value in start.values()])
    assert moved.abs().mean() > 100 * (weights(alone) - weights(helped)).abs().mean()


def test_a_regressor_trains_and_is_scored_by_r2(tmp_path):
    keys = ["config=checkpoints/regressor", *TINY, "prior.longest=300", "stale_gradients=false", "workers=0"]
    path = train([*keys, "steps=4", "prior.delay_share=0.5", f"out={tmp_path}"])
    assert weights(path).isfinite().all()
    assert 0.1 < load_checkpoint(path).training["metrics"]["val/r2"] < 1
    with pytest.raises(InputError, match="nanotabpfn does no regression"):
        train([*TINY, "task=regression"])


def test_workers_draw_the_same_batches(tmp_path):
    alone, helped = (train([*TINY, "steps=3", f"workers={n}", f"out={tmp_path / str(n)}"]) for n in (0, 1))
    assert torch.equal(weights(alone), weights(helped))


def test_the_papers_command_trains_its_model_and_says_what_comes_next(tmp_path, capsys):
    assert load_config(["mask=sliding", "window=256"]).model == "nanotabpfn"
    assert load_config(["model=nanotabstream"]).window == 2048
    main([*TINY, "steps=1", "validation_streams=0", f"out={tmp_path}"])
    assert capsys.readouterr().out.count(f"--checkpoint {tmp_path / 'model.safetensors'}") == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_streams_always_outgrow_the_window(family):
    config = load_config([f"model={family}", "window=2048", "device=cpu"])
    assert config.history + config.rows > config.window
    with pytest.raises(InputError, match="never outgrow"):
        train([f"model={family}", "window=64", "rows=64", "history=0"])


def test_every_mask_gets_the_same_streams_and_targets_when_queries_are_set():
    drawn = []
    for mask in ("bidirectional", "causal", "sliding"):
        config = load_config([*TINY, f"mask={mask}", "queries=8"])
        model = build_model(config)
        drawn.append([predict_batch(model, draw_batch(config, model, [n]), 8)[1] for n in range(4)])
    torch.testing.assert_close(drawn[0], drawn[1])
    torch.testing.assert_close(drawn[0], drawn[2])


def test_validation_ignores_the_run_s_seed_and_batch_and_the_order_of_kinds(monkeypatch):
    options = [*TINY, "mask=bidirectional", "short_contexts=8", "validation_streams=2"]
    model = build_model(load_config(options))
    scores = score_streams(load_config(options), model)
    assert scores.groupby("protocol")["loss"].mean().nunique() == 2
    monkeypatch.setattr("tfmcache.training.validation.DRIFTS", list(DRIFTS)[::-1])
    assert summarise(score_streams(load_config([*options, "seed=3", "batch=5"]), model)) == summarise(scores)


def test_shipped_recipes_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(["config=default"]) == load_config(["config=configs/default.yaml"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("windw=3", "did you mean 'window'"),
        ("mask=slidng", "did you mean 'sliding'"),
        ("model=nanoTabPFN", "did you mean 'nanotabpfn'"),
        ("prior.max_colums=3", "did you mean 'prior.max_columns'"),
        ("prior.drifts=[abrubt]", "did you mean 'abrupt'"),
        ("window=many", "window.*Integer"),
        ("window=0", "window must be above 0"),
        ("minutes=-1", "minutes must be above 0"),
        ("config=nanotabpfm", "did you mean 'nanotabpfn'"),
        ("steps", "expected key=value"),
    ],
)
def test_a_mistake_is_named(argument, message):
    with pytest.raises(InputError, match=message):
        load_config([argument])


@pytest.mark.parametrize("name", ["default", "long-memory-2", "regressor"])
def test_the_recipe_is_the_one_that_made_the_shipped_checkpoint(name):
    recipe = asdict(load_config([f"config={name if name == 'default' else f'checkpoints/{name}'}"]))
    training = load_checkpoint(name).training
    if name != "regressor":  # the recipe is its first run
        training = training["started_from"]
    for key in ("task", "window", "batch", "lr", "gradient_clip", "seed", "init", "prior"):
        assert recipe[key] == training["config"][key]
    assert recipe["nanotabstream"] == asdict(NanoTabStreamConfig(**training["config"]["nanotabstream"]))
    assert recipe["steps"] == training["metrics"]["step"]


@pytest.mark.parametrize("name", ["nanotabpfn", "nanotabicl", "nanotabpfn-causal"])
def test_the_papers_families_ship_with_their_recipes_and_have_learned(name):
    recipe, shipped = load_config([f"config=checkpoints/{name}"]), load_checkpoint(name)
    used, values = shipped.training["config"], asdict(recipe)
    assert recipe.steps == shipped.training["metrics"]["step"]
    assert shipped.training["started_from"] == (recipe.init and load_checkpoint(recipe.init).training)
    for key in (
        recipe.model,
        "mask",
        "window",
        "recency_bias",
        "rows",
        "batch",
        "lr",
        "warmup_steps",
    ):
        assert values[key] == used[key]
    assert used["prior"].items() <= values["prior"].items()
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    assert (Replay(name).feed(x, y).argmax(1) == y)[200:].mean() > 0.85


def test_the_mask_study_pairs_streams(tmp_path):
    shared = {"model": "nanotabpfn", "window": 8, "recency_bias": False, "short_contexts": [8], "seed": 0}
    difficulty = np.random.default_rng(0).uniform(0.5, 0.8, 4)
    for mask, gains in {
        "bidirectional": {"val_split": 0, "val_last8": 0.07},
        "sliding": {"val_split": 0.1},
    }.items():
        (tmp_path / mask).mkdir()
        (tmp_path / mask / "config.json").write_text(json.dumps(shared | {"mask": mask}))
        rows = [
            {"protocol": protocol, "drift": drift, "stream": stream, "accuracy": base + gain}
            for protocol, gain in gains.items()
            for drift in DRIFTS
            for stream, base in enumerate(difficulty)
        ]
        pd.DataFrame(rows).to_csv(tmp_path / mask / "validation.csv")
    study = runpy.run_path(str(ROOT / "benchmarks" / "mask_study.py"))
    tables = study["report"](study["read_runs"](tmp_path))
    assert "| sliding 8 | +10.0 ± 0.0" in tables and "bidirectional, last 8 | +3.0 ± 0.0" in tables


def test_imports_point_one_way():
    def loaded(modules):
        script = f"import sys, {modules}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not loaded("tfmcache.training.run") & {"wandb", "river", "onnxruntime"}
    assert not loaded("tfmcache.serving.pool, tfmcache.serving.replay") & {
        "lightning",
        "wandb",
        "priors",
        "river",
    }
