import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from lightning.pytorch.loggers import Logger

from tfmcache.errors import InputError
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.datasets import load_stream
from tfmcache.evaluation.metrics import Scorecard
from tfmcache.evaluation.sweeps import trial
from tfmcache.evaluation.sweeps.dashboard import SECTIONS, build_workspace
from tfmcache.evaluation.sweeps.run import main
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.serving.replay import Replay
from tfmcache.training import run

CONFIGS = Path(__file__).parents[2] / "configs" / "sweeps"
TINY = "config=configs/compact/nanotabpfn.yaml steps=2 rows=16 window=8 batch=1 validation_streams=1 seed=0"


@pytest.fixture
def logged(monkeypatch):
    """The names that the programs send to wandb."""
    names = set()

    def start_run(project, *_):
        return project and mock.MagicMock(log=lambda values, **_: names.update(values))

    def logger(experiment):
        return mock.Mock(
            Logger, log_metrics=lambda metrics, step: experiment.log(metrics), name="", version=""
        )

    monkeypatch.setattr(run, "WandbLogger", logger)
    for module in (run, trial, bench_command):
        monkeypatch.setattr(module, "start_run", start_run)
    return names


def sweep(name, overrides, out):
    main([name, *overrides.split(), "--out", str(out)])
    folder = out / Path(name).stem
    return pd.read_csv(folder / "results.csv"), (folder / "report.md").read_text(encoding="utf-8")


def check_section(section, report, logged):
    for panel in SECTIONS[section]:
        assert {
            key for key in panel.keys if not key.startswith("val/")
        } <= logged and f"## {panel.title}" in report
    assert report.count("\n## ") == len(SECTIONS[section])


def test_an_interrupted_sweep_resumes_and_reports_every_panel(tmp_path, logged, monkeypatch):
    trained, train = [], run.train

    def train_until_interrupted(arguments):
        trained.append(arguments)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(arguments)

    monkeypatch.setattr(run, "train", train_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep("optimizer", f"{TINY} window=[4,8] optimizer=adamw lr=0.01", tmp_path)
    table, report = sweep("optimizer", f"{TINY} window=[4,8] optimizer=adamw lr=0.01", tmp_path)
    assert ["window=4" in arguments for arguments in trained] == [True, False, False]
    check_section("Training", report, logged)
    assert (tmp_path / "optimizer" / "training_window.png").is_file()

    for path in tmp_path.glob("models/*/model.safetensors"):
        saved = load_checkpoint(path)
        rows = table[(table.window == saved.model.config.window) & (table.drift == "abrupt")]
        assert set(rows.value) == {saved.training["metrics"]["val_split/accuracy_abrupt"]}


def test_transfer_scores_the_trained_model_on_the_stream(tmp_path, logged):
    overrides = f"{TINY} recency_bias=true stream=sine limit=300"
    table, report = sweep(str(CONFIGS / "transfer.yaml"), overrides, tmp_path)
    check_section("Transfer", report, logged)
    [checkpoint] = tmp_path.glob("models/*/model.safetensors")
    stream, scorecard = load_stream("sine", limit=300), Scorecard()
    scorecard.update(stream.y, Replay(checkpoint).feed(stream.x, stream.y))
    assert table.set_index("metric").value["transfer/accuracy"] == scorecard.summary()["accuracy"]


def test_every_trial_logs_the_model_that_it_asked_for(tmp_path, logged):
    results = []
    for steps in (4, 2, 4):
        logged.clear()
        results.append(trial.Trial(f"{TINY} steps={steps} stream=sine limit=200 out={tmp_path}".split()))
        results[-1].run()
        assert "transfer/accuracy" in logged
        assert load_checkpoint(results[-1].training.checkpoint()).training["metrics"]["step"] == steps
    assert len(list(tmp_path.glob("models/*/"))) == 2


def test_a_trial_trains_on_two_devices(tmp_path):
    line = f"{TINY} devices=2 device=cpu stream=sine limit=200 out={tmp_path} wandb_project=null"
    done = subprocess.run(
        [sys.executable, "-m", trial.__name__, *line.split()], capture_output=True, timeout=600
    )
    assert done.stdout.count(b"transfer/accuracy") == 1, done.stderr.decode()


def test_serving_benchmarks_the_trained_model(tmp_path, logged):
    table, report = sweep("serving", f"{TINY} stream=sine limit=50 budgets=8 scored=20", tmp_path)
    check_section("Serving", report, logged)
    assert list(table[table.metric == "bench/peak_mb"].dropna(subset="value").path) == [
        "reencode",
        "cached_eager",
    ]


def test_budgets_logs_an_offline_run(tmp_path, tiny_checkpoint):
    import wandb

    wandb.teardown()  # it reads the environment once
    overrides = f"checkpoint={tiny_checkpoint('nanotabpfn')} budgets=8 start=8 rows=5"
    table, _ = sweep("budgets", overrides, tmp_path)
    wandb.teardown()
    assert set(table.path) == {"reencode", "cached_eager", "cached"}
    [run] = tmp_path.glob("wandb/offline-run-*")
    assert list(run.rglob("table*.json")) and list(run.rglob("plot*.png"))


def test_the_benchmark_logs_unasked_only_inside_a_sweep(tmp_path, tiny_checkpoint, logged):
    line = (
        f"--checkpoint={tiny_checkpoint('nanotabpfn')} --budgets=8 --rows=2 --laps=0 --plot={tmp_path}/p.png"
    )
    bench_command.main(line.split())
    assert not logged
    os.environ["WANDB_SWEEP_ID"] = "abc"
    bench_command.main(line.split())
    assert {"bench/table", "bench/plot"} <= logged


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("optimiser", "", "did you mean 'optimizer'"),
        ("optimizer", "steps", "expected key=value"),
        ("optimizer", "stpes=2", "did you mean 'steps'"),
        ("optimizer", "mask=[causal,slidng]", "did you mean 'sliding'"),
        ("transfer", "stream=noaa", "data=FOLDER"),
        ("transfer", "stream=sine mask=bidirectional", "serves from the cache"),
        ("serving", "stream=sine limit=500", "needs 1,100 rows"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_training(name, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep(name, overrides, tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_dashboard_holds_every_panels_keys():
    pytest.importorskip("wandb_workspaces")
    view = build_workspace("team", "tfmcache")._to_model().model_dump_json()  # what `save` sends
    assert all(key in view for panels in SECTIONS.values() for panel in panels for key in panel.keys)
