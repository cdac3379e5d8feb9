"""What studies and sweeps share: the command line, the models that they train, and the way to a report."""

import subprocess
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from filelock import FileLock

from tfmcache.cli import Parser
from tfmcache.errors import InputError, unknown
from tfmcache.evaluation.grid import Job, run_jobs
from tfmcache.evaluation.reports import Reports, write_reports


def experiment_parser(kind: str, configs: Path) -> Parser:
    """Its `files` are a given path, or NAME.yaml and each NAME.PART.yaml in `configs`."""
    known = sorted({path.name.partition(".")[0] for path in configs.glob("*.yaml")})

    def files(name: str) -> list[Path]:
        if Path(name).is_file():
            return [Path(name)]
        if name not in known:
            raise ArgumentTypeError(unknown(kind, name, known))
        return [configs / f"{name}.yaml", *sorted(configs.glob(f"{name}.*.yaml"))]

    parser = Parser(
        prog=f"{kind}.py", description=f"Run a {kind}, or resume it after its last finished cell."
    )
    parser.add_argument("files", type=files, metavar="NAME", help=f"a YAML file, or {', '.join(known)}")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as data=FOLDER 'seed=[0,1]'")
    return parser


class Training:
    """A checked `train.py` command line. Its model is trained once, and shared by all who name it."""

    def __init__(self, arguments: Sequence[str], out: Path) -> None:
        from tfmcache.training.config import load_config
        from tfmcache.training.run import run_name

        self.config = load_config(arguments)
        self.identity = run_name(self.config)
        self.folder = out / "models" / self.identity
        self.arguments = [*arguments, f"out={self.folder}"]
        self.finished = False

    def checkpoint(self) -> Path:
        """Trains or resumes. Processes that want the same model take turns."""
        from tfmcache.training.run import MODEL_FILE, train

        with FileLock(self.folder.with_suffix(".lock")):
            if not self.finished and self.config.devices == 1:
                train(self.arguments)
            elif not self.finished:
                # Lightning starts its whole program again for each further device. Were that program
                # this one, it would wait here for the lock.
                command = [sys.executable, "-m", "tfmcache.cli", "train", *self.arguments]
                if subprocess.run(command).returncode:
                    raise InputError(f"training in {self.folder} failed; its error is above")
        self.finished = True
        return self.folder / MODEL_FILE


def run_experiment(jobs: Sequence[Job], reports: Reports, out: Path, name: str) -> pd.DataFrame:
    """Keeps finished cells in OUT/cells, and writes the tidy table and its reports to OUT/NAME."""
    table = run_jobs(jobs, out / "cells")
    (out / name).mkdir(exist_ok=True)
    table.to_csv(out / name / "results.csv", index=False)
    write_reports(table, reports, out / name)
    print(f"\nresults and figures: {out / name}")
    return table
