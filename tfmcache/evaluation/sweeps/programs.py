"""The programs that a sweep file may name, run in this process, with their results as tidy rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from priors.drift import DRIFTS
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.bench.report import COSTS, SCORES, Report
from tfmcache.evaluation.grid import Measurement
from tfmcache.evaluation.sweeps.trial import Trial, model_identity, train_once
from tfmcache.training.config import load_config
from tfmcache.training.progress import METRICS_FILE


class Job(NamedTuple):
    """A command line that has been checked."""

    identity: Any  # all that its result depends on, as JSON values
    run: Callable[[], list[Measurement]]


def _training_rows(checkpoint: Path) -> list[Measurement]:
    # A resumed run may have written a step twice.
    log = pd.read_csv(checkpoint.with_name(METRICS_FILE)).drop_duplicates("step", keep="last")
    curves = log.melt("step", ["train/loss", "val/accuracy"], "metric").dropna().to_dict("records")
    last = log.iloc[-1]
    by_drift = {drift: last[f"val/accuracy_{drift}"] for drift in DRIFTS} | {"mean": last["val/accuracy"]}
    return [
        *({"drift": drift, "metric": "prior_accuracy", "value": value} for drift, value in by_drift.items()),
        {"metric": "train/rows_per_second", "value": last["train/rows_per_second"]},
        *({str(key): value for key, value in row.items()} for row in curves),
    ]


def _bench_rows(report: Report) -> list[Measurement]:
    return [
        {"path": row["path"], "budget": row["budget"], "metric": f"bench/{name}", "value": row[name]}
        for row in report["results"]
        for name in (*COSTS, *SCORES, "cpu_ms_per_row", "agreement")
    ]


def training(arguments: Sequence[str], out: Path) -> Job:
    config = load_config(arguments)
    return Job(model_identity(config), lambda: _training_rows(train_once(arguments, config, out)))


def benchmark(arguments: Sequence[str], out: Path) -> Job:
    options = bench_command.parse_arguments(["--wandb", f"--plot={out / 'serve_bench.png'}", *arguments])
    bench = bench_command.prepare(options)
    identity = [bench.setup.checkpoint.fingerprint, bench.stream.digest, str(bench.setup.device)]
    identity += [options.budgets, options.rows]
    return Job(identity, lambda: _bench_rows(bench_command.measure(options, bench)))


def train_and_score(arguments: Sequence[str], out: Path) -> Job:
    trial = Trial(arguments)

    def run() -> list[Measurement]:
        result = trial.run(out)
        if trial.budgets:
            return _bench_rows(result)
        return [{"metric": name, "value": value} for name, value in result.items()]

    return Job([model_identity(trial.config), trial.stream.digest, trial.budgets, trial.config.scored], run)


PROGRAMS: dict[str, Callable[[Sequence[str], Path], Job]] = {
    "train.py": training,
    "serve_bench.py": benchmark,
    "tfmcache.evaluation.sweeps.trial": train_and_score,
}
