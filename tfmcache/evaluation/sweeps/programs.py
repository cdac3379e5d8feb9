"""The programs that a sweep file may name, run in this process, with their results as tidy rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from priors.drift import DRIFTS
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.bench.report import COSTS, SCORES, Report
from tfmcache.evaluation.grid import Measurement, measurements
from tfmcache.evaluation.runner import Training
from tfmcache.evaluation.sweeps.trial import Trial
from tfmcache.training.progress import METRICS_FILE

Checked = tuple[Any, Callable[[], list[Measurement]]]  # a job's identity, and how to run it


def _training_rows(checkpoint: Path) -> list[Measurement]:
    log = pd.read_csv(checkpoint.with_name(METRICS_FILE)).groupby("step").last()
    last = log.ffill().iloc[-1]

    def curve(column: str, metric: str, **axes: str) -> list[Measurement]:
        points = log[column].dropna().items()
        return [axes | {"step": step, "metric": metric, "value": value} for step, value in points]

    rows = curve("train/loss", "train/loss") + measurements(last[["train/rows_per_second"]].to_dict())
    for column in log.columns[log.columns.str.fullmatch("val.*/accuracy")]:
        protocol = column.removesuffix("/accuracy")
        rows += curve(column, "validation_accuracy", protocol=protocol)
        for drift, name in ({drift: f"{column}_{drift}" for drift in DRIFTS} | {"mean": column}).items():
            rows += measurements({"prior_accuracy": last[name]}, protocol=protocol, drift=drift)
    return rows


def _bench_rows(report: Report) -> list[Measurement]:
    return [
        {"path": row["path"], "budget": row["budget"], "metric": f"bench/{name}", "value": row[name]}
        for row in report["results"]
        for name in (*COSTS, *SCORES, "cpu_ms_per_row", "agreement")
    ]


def train(arguments: Sequence[str], out: Path) -> Checked:
    training = Training(arguments, out)
    return training.identity, lambda: _training_rows(training.checkpoint())


def benchmark(arguments: Sequence[str], out: Path) -> Checked:
    options = bench_command.parse_arguments(["--wandb", f"--plot={out / 'serve_bench.png'}", *arguments])
    bench = bench_command.prepare(options)
    identity = [bench.setup.checkpoint.fingerprint, bench.stream.digest, str(bench.setup.device)]
    identity += [options.budgets, options.rows]
    return identity, lambda: _bench_rows(bench_command.measure(options, bench))


def train_and_score(arguments: Sequence[str], out: Path) -> Checked:
    trial = Trial(arguments, out)
    identity = [trial.training.identity, trial.stream.digest, trial.budgets, trial.config.scored]
    return identity, lambda: _bench_rows(trial.run()) if trial.budgets else measurements(trial.run())


PROGRAMS = {"train.py": train, "serve_bench.py": benchmark, Trial.__module__: train_and_score}
