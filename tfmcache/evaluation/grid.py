"""Run a grid of cells into one tidy table, keeping each finished cell so that a second run resumes."""

import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from tfmcache.atomic import write_atomically

Axes = dict[str, Any]  # a cell's value on each axis; these become the table's first columns
Result = Mapping[str, Any]  # numbers and numeric arrays by name
Measurement = dict[str, Any]  # "metric" and "value", and any coordinates such as "row"


def product(**axes: Sequence[Any]) -> list[Axes]:
    """Every combination, the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def measurements(values: Mapping[str, Any], **coordinates: Any) -> list[Measurement]:
    """Each number as a metric of its name."""
    numbers = {name: np.float64(value) for name, value in values.items()}  # None becomes NaN
    return [coordinates | {"metric": name, "value": value} for name, value in numbers.items()]


class Job(NamedTuple):
    """The work of one cell."""

    axes: Axes
    identity: Any  # all that the result depends on, as JSON values
    run: Callable[[], Result] | None  # None shows a kept result, and leaves a missing one out
    measure: Callable[[Result], Iterable[Measurement]] = measurements  # so a new metric costs no rerun
    redo: bool = False


def run_jobs(jobs: Sequence[Job], folder: Path) -> pd.DataFrame:
    """One table row per measurement of each job, whether it ran now or was kept in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    for job in (progress := tqdm(jobs, unit="cell", disable=None)):
        digest = hashlib.sha256(json.dumps(job.identity, sort_keys=True).encode()).hexdigest()
        path = folder / f"{digest[:20]}.npz"
        if job.run and (job.redo or not path.exists()):
            progress.set_postfix(job.axes)
            np.savez_compressed(content := io.BytesIO(), **job.run())
            write_atomically(path, content.getvalue())
        if path.exists():
            with np.load(path) as kept:
                rows += (job.axes | measurement for measurement in job.measure(dict(kept)))
    columns = dict.fromkeys(name for row in rows for name in row if name not in ("metric", "value"))
    return pd.DataFrame(rows, columns=[*columns, "metric", "value"])


def run_grid(cells: Sequence[Axes], run: Callable[[Axes], Result], folder: Path) -> pd.DataFrame:
    """The plain case: a cell's numbers depend on its axes alone."""
    return run_jobs([Job(cell, cell, partial(run, cell)) for cell in cells], folder)
