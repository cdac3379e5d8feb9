"""python sweep.py NAME [key=value ...]: runs here the command lines that a wandb agent would."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from priors.drift import DRIFTS
from tfmcache.errors import InputError, unknown
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.bench.report import COSTS, SCORES, Report
from tfmcache.evaluation.grid import Axes, Job, Measurement, measurements, product
from tfmcache.evaluation.runner import Training, experiment_parser, run_experiment
from tfmcache.evaluation.sweeps.dashboard import REPORTS
from tfmcache.evaluation.sweeps.trial import Trial
from tfmcache.overrides import RECIPES, split_override
from tfmcache.training.progress import METRICS_FILE

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
MACROS = {"${args}": "--", "${args_no_hyphens}": ""}  # and what each puts before key=value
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


@dataclass(frozen=True)
class Sweep:
    program: str
    arguments: list[str]  # what follows the program in the file's command
    cells: list[Axes]

    def command_line(self, cell: Axes) -> list[str]:
        """Values are spelled by `str`, as an agent does: None, True, False."""
        spelled = {macro: [f"{start}{k}={v}" for k, v in cell.items()] for macro, start in MACROS.items()}
        return [word for argument in self.arguments for word in spelled.get(argument, [argument])]

    def job(self, cell: Axes, axes: Sequence[str], out: Path) -> Job:
        identity, run = PROGRAMS[self.program](self.command_line(cell), out)
        return Job(
            {key: Path(cell[key]).stem if key == "config" else cell[key] for key in axes if key in cell},
            identity,
            run=lambda: {"rows": json.dumps(run())},
            measure=lambda kept: json.loads(kept["rows"].item()),
        )


def _parse_yaml(text: str, where: object) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML: {' '.join(str(error).split())}") from None


def _values(name: str, parameter: Any) -> list[Any]:
    match parameter:
        case {"value": value}:
            return [value]
        case {"values": [_, *_] as values}:
            return list(values)
    raise InputError(f"the parameter {name} needs a value or a list of values to run locally")


def load_sweep(path: Path, overrides: Sequence[str] = ()) -> Sweep:
    """An override `key=value` fixes a parameter, and `key=[a,b]` makes it an axis."""
    match _parse_yaml(path.read_text(encoding="utf-8"), path):
        case {"program": str(program), "method": "grid", "parameters": dict(parameters)} as content:
            command = [str(part) for part in content.get("command", DEFAULT_COMMAND)]
        case _:
            raise InputError(f"{path} needs a program, parameters and 'method: grid' to run locally")
    arguments = command[command.index("${program}") + 1 :] if "${program}" in command else []
    macros = {argument for argument in arguments if "${" in argument}
    if not macros or macros - MACROS.keys():
        raise InputError(f"the command in {path} must have ${{program}}, then {' or '.join(MACROS)} alone")
    if program not in PROGRAMS:
        raise unknown("program", program, PROGRAMS)
    for key, text in map(split_override, overrides):
        parameters[key] = {"values": _parse_yaml(text, key)} if text.startswith("[") else {"value": text}
    return Sweep(program, arguments, product(**{key: _values(key, parameters[key]) for key in parameters}))


def main(arguments: Sequence[str]) -> None:
    parser = experiment_parser("sweep", RECIPES / "sweeps")
    parser.add_argument("--out", type=Path, default="runs/sweeps", help="(default: %(default)s)")
    options = parser.parse_intermixed_args(arguments)
    name = options.files[0].stem
    os.environ.update(WANDB_MODE="offline", WANDB_RUN_GROUP=name, WANDB_SILENT="true")
    sweeps = [load_sweep(path, options.overrides) for path in options.files]
    cells = [cell for sweep in sweeps for cell in sweep.cells]
    axes = [
        key
        for key in dict.fromkeys(key for cell in cells for key in cell)
        # A benchmark's rows carry their own budget.
        if key in ("config", "stream") or (key != "budgets" and len({str(c.get(key)) for c in cells}) > 1)
    ]
    jobs = [sweep.job(cell, axes, options.out) for sweep in sweeps for cell in sweep.cells]
    run_experiment(jobs, REPORTS, options.out, name)
