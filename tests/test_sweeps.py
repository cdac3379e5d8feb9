import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from lightning.pytorch.loggers import Logger
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args, load_sweep_config

from tfmcache.errors import InputError
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.datasets import load_stream
from tfmcache.evaluation.metrics import Scorecard
from tfmcache.evaluation.sweeps import trial
from tfmcache.evaluation.sweeps.dashboard import SECTIONS, build_workspace
from tfmcache.evaluation.sweeps.run import load_sweep, main
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.serving.replay import Replay
from tfmcache.training import run
from tfmcache.training.config import load_config

CONFIGS = Path(__file__).parents[1] / "configs" / "sweeps"
TINY = "config=configs/compact/nanotabpfn.yaml steps=2 rows=16 window=8 batch=1 validation_streams=1 seed=0"

WANDB_KEYS = {"description", "project", "program", "method", "metric", "command", "parameters"}


@pytest.fixture(autouse=True)
def offline_in_the_checkout(monkeypatch):
    """Sweep files name their recipes from the checkout, and the local command sets wandb's variables."""
    monkeypatch.chdir(Path(__file__).parents[1])
    with mock.patch.dict("os.environ", WANDB_MODE="offline"):
        yield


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


def agents_arguments(path, cell):
    """What wandb's agent passes after the program, by its own functions."""
    macros = create_sweep_command_args({"args": {key: {"value": value} for key, value in cell.items()}})
    command = load_sweep_config(path)["command"]
    after = command[command.index("${program}") + 1 :]
    return [word for part in after for word in (macros[part[2:-1]] if part.startswith("${") else [part])]


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_local_command_lines_are_the_agents_and_the_program_takes_them(path):
    sweep = load_sweep(path)
    assert load_sweep_config(path).keys() <= WANDB_KEYS
    cells = sweep.cells
    assert [sweep.command_line(cell) for cell in cells] == [agents_arguments(path, cell) for cell in cells]
    for cell in (cells[0], cells[-1]):
        line = sweep.command_line(cell)
        if sweep.program == "serve_bench.py":
            assert bench_command.parse_arguments(line).budgets == str(cell["budgets"])
            continue
        if sweep.program == "train.py":
            settings = vars(load_config(line))
        else:
            given = trial.Trial([*line, "stream=sine"])
            settings = vars(given.training.config) | vars(given.config) | {"stream": cell["stream"]}
        plain = {key: value for key, value in cell.items() if key != "config" and "." not in key}
        assert {key: settings[key] for key in plain} == plain  # null and booleans among them


def test_an_override_fixes_a_parameter_or_makes_an_axis():
    sweep = load_sweep(Path("configs/sweeps/optimizer.yaml"), ["optimizer=muon", "lr=[0.1,0.2]"])
    assert [(cell["optimizer"], cell["seed"], cell["lr"]) for cell in sweep.cells] == [
        ("muon", seed, lr) for lr in (0.1, 0.2) for seed in (0, 1)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{program: train.py, method: bayes, parameters: {}}", "method: grid"),
        ("{program: train.py, method: grid, parameters: {lr: {min: 0, max: 1}}}", "lr needs a value"),
        ("{program: train.py, method: grid, parameters: {}, command: [python]}", "must have"),
        ("{program: a, method: grid, parameters: {}, command: ['${program}', '${args_json}']}", "must have"),
        ("{program: [", "is not YAML"),
    ],
)
def test_a_file_that_cannot_run_locally_is_refused(text, message, tmp_path):
    (tmp_path / "sweep.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(
    ("arguments", "quoted"),
    [
        ("model=nanotabpfn nanotabpfn.classes=2", 356_066),
        ("config=configs/nanotabpfn.yaml nanotabpfn.classes=2", 1_292_482),
        ("config=configs/nanotabicl.yaml nanotabicl.inducing=64", 8_118_874),
    ],
)
def test_the_recipes_have_the_papers_sizes(arguments, quoted):
    model = build_model(load_config(arguments.split()))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(quoted, abs=500)
