"""Runs the cells of sweep files into one tidy table."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tfmcache.evaluation.grid import Cell, run_grid
from tfmcache.evaluation.sweeps.files import Sweep
from tfmcache.evaluation.sweeps.programs import PROGRAMS, Job
from tfmcache.overrides import unknown


def _job(sweep: Sweep, cell: Cell, out: Path) -> Job:
    if sweep.program not in PROGRAMS:
        raise unknown("program", sweep.program, PROGRAMS)
    return PROGRAMS[sweep.program](sweep.command_line(cell), out)


def _label(key: str, value: object) -> object:
    """As the value should read in a table's row or a legend."""
    if key == "config":
        return Path(str(value)).stem
    return (key if value else f"no {key}") if isinstance(value, bool) else value


def run_sweeps(sweeps: Sequence[Sweep], out: Path) -> pd.DataFrame:
    """Every cell is checked before the first one runs. Finished cells are kept in OUT/cells."""
    cells = [(sweep, cell) for sweep in sweeps for cell in sweep.cells()]
    jobs = [_job(sweep, cell, out) for sweep, cell in cells]
    keys = dict.fromkeys(key for _, cell in cells for key in cell)
    # A benchmark's rows carry their own budget.
    axes = [
        key
        for key in keys
        if key in ("config", "stream") or (key != "budgets" and len({str(c.get(key)) for _, c in cells}) > 1)
    ]
    labelled = [
        {"job": number} | {key: _label(key, cell[key]) for key in axes if key in cell}
        for number, (_, cell) in enumerate(cells)
    ]
    table = run_grid(
        labelled,
        run=lambda cell: {"rows": json.dumps(jobs[cell["job"]].run())},
        folder=out / "cells",
        measure=lambda _, kept: json.loads(kept["rows"].item()),
        identity=lambda cell: jobs[cell["job"]].identity,
    )
    return table.drop(columns="job")
