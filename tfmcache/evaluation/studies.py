"""python study.py NAME [key=value ...]: a grid of passes, what to measure and what to draw."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf

from tfmcache.errors import InputError, unknown
from tfmcache.evaluation.datasets import Stream, load_stream
from tfmcache.evaluation.datasets.validation import GROUPS
from tfmcache.evaluation.grid import Axes, Job, Measurement, Result, product
from tfmcache.evaluation.learners.registry import LearnerSpec, find_learner
from tfmcache.evaluation.measures import FOR_NUMBERS, MEASURES, Pass, probed_points
from tfmcache.evaluation.metrics import WARMUP_ROWS
from tfmcache.evaluation.prequential import prequential, probe, task_of, weigh
from tfmcache.evaluation.reports import check_reports
from tfmcache.evaluation.runner import Training, experiment_parser, run_experiment
from tfmcache.overrides import RECIPES, parse_overrides

PASS_AXES = ("delay", "queries", "shuffle", "nominal", "seed")
DOCS_FOLDERS = {"md": "results", "png": "figures"}


@dataclass
class Study:
    # The grid is the product of these axes.
    learners: list[str] = field(default_factory=list)
    streams: list[str] = field(default_factory=list)
    delay: list[int] = field(default_factory=lambda: [0])
    queries: list[int] = field(default_factory=lambda: [1])  # rows predicted per call
    shuffle: list[int] = field(default_factory=lambda: [0])  # permute rows inside blocks of this size
    nominal: list[bool] = field(default_factory=lambda: [True])  # false: codes are passed as numbers
    seed: list[int] = field(default_factory=lambda: [1])
    vary: dict[str, list[Any]] = field(default_factory=dict)  # options, for the learners that take them
    models: dict[str, list[str]] = field(default_factory=dict)  # checkpoints to train, by their arguments

    train: list[str] = field(default_factory=list)  # the arguments that all models share
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # learner -> option -> value
    checkpoint: str | None = None  # for the learners that take one
    data: str | None = None  # the folder of stream files
    limit: int | None = None  # rows per stream
    task: str | None = None  # of the files' targets; by default as in `tfmcache evaluate`
    arrivals: bool = False  # labels come when the file STREAM_label_arrives says
    probes: list[int] = field(default_factory=list)  # map the decision boundary after these rows; no scores

    measures: list[str] = field(default_factory=lambda: ["scores", "timing"])
    warmup: int = WARMUP_ROWS  # rows left out of the scores, plus the delay
    timing_warmup: int = 100  # rows left out of the times
    usd_per_hour: float = 0.384  # the paper's CPU host; its GPU host costs 0.56
    reports: dict[str, dict[str, Any]] | None = None

    out: str = "runs"  # holds the finished cells, which all studies share, and a folder per study
    only: list[str] | None = None  # run cells of these learners alone; the others show what is kept
    redo: list[str] = field(default_factory=list)  # run these learners even where a cell is kept
    docs: str | None = None  # also copy tables to DOCS/results and figures to DOCS/figures

    def __post_init__(self) -> None:
        if not (self.learners and self.streams):
            raise InputError("a study needs learners and streams")
        self.streams = [name for given in self.streams for name in GROUPS.get(given, [given])]
        counts = {name: getattr(self, name) for name in ("delay", "queries", "shuffle", "seed", "probes")}
        counts |= {name: [getattr(self, name)] for name in ("limit", "warmup", "timing_warmup")}
        counts |= {name: self.vary.get(name, []) for name in ("budget", "refresh")}
        for name, values in counts.items():
            least = int(name in ("queries", "limit", "probes", "budget", "refresh"))
            if any(value is not None and (not isinstance(value, int) or value < least) for value in values):
                raise InputError(f"{name} takes whole numbers of {least} or more, not {values}")
        if strangers := set(self.measures) - MEASURES.keys():
            raise unknown("measure", min(strangers), MEASURES)
        if strangers := {*self.redo, *(self.only or [])} - set(self.learners):
            raise InputError(f"{min(strangers)!r} is not among the learners: {', '.join(self.learners)}")
        if self.probes and (any(self.delay) or set(self.queries) != {1} or self.arrivals):
            raise InputError("probes need delay=0, queries=1 and no arrivals")
        if self.arrivals and any(self.shuffle):
            raise InputError("rows whose labels arrive at given times cannot be shuffled")
        if (self.train and not self.models) or (self.models and self.checkpoint):
            raise InputError("give either a checkpoint, or models with the train arguments that they share")
        check_reports(self.reports or {})

    def jobs(self) -> list[Job]:
        """One for each pass of a learner over a stream. All are checked before the first one runs."""
        specs = {name: find_learner(name, self.options.get(name, {})) for name in self.learners}
        for option in self.vary:  # An option may be meant for a learner that this run leaves out.
            if not any(spec.takes(option) for spec in specs.values()) and not any(
                option in own for own in self.options.values()
            ):
                raise InputError(f"none of {', '.join(specs)} takes the option {option!r}")
        if self.models and not any(spec.wants_checkpoint for spec in specs.values()):
            raise InputError(f"none of {', '.join(specs)} takes the checkpoint of a trained model")
        trainings = {
            (model, seed): Training([f"seed={seed}", *self.train, *arguments], Path(self.out))
            for model, arguments in self.models.items()
            for seed in self.seed
        }
        jobs = []
        for given in self.streams:
            stream = load_stream(given, self.data, self.limit, self.arrivals, self.task)
            for learner, spec in specs.items():
                axes = {"model": list(self.models)} if self.models and spec.wants_checkpoint else {}
                axes |= {name: getattr(self, name) for name in PASS_AXES}
                axes |= {option: values for option, values in self.vary.items() if spec.takes(option)}
                for cell in product(learner=[learner], stream=[stream.name], **axes):
                    training = trainings.get((cell.get("model", ""), cell["seed"]))
                    jobs.append(self._job(cell, spec, stream, training))
        return jobs

    def _job(self, cell: Axes, spec: LearnerSpec, stream: Stream, training: Training | None) -> Job:
        given = {"checkpoint": self.checkpoint} if self.checkpoint and spec.wants_checkpoint else {}
        spec = spec.with_options(**given | {key: cell[key] for key in self.vary if key in cell})
        spec = spec.for_task(stream.regresses)
        if stream.regresses and (self.probes or set(self.measures) - set(FOR_NUMBERS)):
            raise InputError(f"{stream.name} is a regression stream, with only {', '.join(FOR_NUMBERS)}")
        weighs = "growth" in self.measures

        def run() -> Result:
            trained = spec.with_options(checkpoint=str(training.checkpoint())) if training else spec
            seen = stream if cell["nominal"] else replace(stream, nominal={})
            seen = seen.shuffled(cell["shuffle"], cell["seed"]) if cell["shuffle"] else seen
            task = task_of(seen, cell["delay"], cell["seed"])
            if self.probes:
                return probe(trained, task, seen, self.probes)
            if weighs:
                return weigh(trained, task, seen, cell["queries"])
            return prequential(trained.build(task), seen, task.delay, cell["queries"])

        # Contents stand for names: a changed file runs again, and a moved one does not.
        options = dict(spec.options)
        if training or "checkpoint" in options:
            options["checkpoint"] = training.identity if training else _fingerprint(options["checkpoint"])
        identity = [spec.path, options, stream.digest, self.probes, weighs, *map(cell.get, PASS_AXES)]
        redo = cell["learner"] in self.redo
        may_run = redo or self.only is None or cell["learner"] in self.only
        measure = probed_points if self.probes else partial(self._measure, cell, stream)
        return Job(cell, identity, run if may_run else None, measure, redo)

    def _measure(self, cell: Axes, stream: Stream, trace: Result) -> Iterator[Measurement]:
        settings = (self.warmup, self.timing_warmup, self.usd_per_hour, self.arrivals)
        run = Pass(trace, stream.drifts, cell["delay"], cell["queries"], *settings)
        return (measurement for name in self.measures for measurement in MEASURES[name](run))


def _fingerprint(checkpoint: str | None) -> str:
    from tfmcache.models.checkpoint import load_checkpoint

    return load_checkpoint(checkpoint).fingerprint


def load_study(path: Path, overrides: Sequence[str] = ()) -> Study:
    return parse_overrides(Study, [f"config={path}", *overrides])


def run_study(study: Study, name: str) -> pd.DataFrame:
    """Write the config, the tidy table and the reports to OUT/NAME, and return the table."""
    table = run_experiment(study.jobs(), study.reports or {}, Path(study.out), name)
    OmegaConf.save(study, Path(study.out, name, "config.yaml"))
    for report in study.reports or {} if study.docs else ():
        for suffix, folder in DOCS_FOLDERS.items():
            if (path := Path(study.out, name, f"{report}.{suffix}")).exists():
                (target := Path(study.docs or "", folder)).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
    return table


def main(arguments: Sequence[str]) -> None:
    options = experiment_parser("study", RECIPES / "studies").parse_args(arguments)
    for path in options.files:
        run_study(load_study(path, options.overrides), path.stem)
