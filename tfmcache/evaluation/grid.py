"""Run a grid of cells into one tidy table, keeping each finished cell so that a second run resumes."""

import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from tfmcache.atomic import write_atomically

Cell = dict[str, Any]  # one value per axis; these become the table's first columns
Result = Mapping[str, Any]  # numbers and numeric arrays by name
Measurement = dict[str, Any]  # "metric" and "value", and any coordinates such as "row"


def product(**axes: Sequence[Any]) -> list[Cell]:
    """Every combination, the last axis changing fastest.

    >>> product(mask=["causal"], seed=[0, 1])
    [{'mask': 'causal', 'seed': 0}, {'mask': 'causal', 'seed': 1}]
    """
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def scalars(cell: Cell, result: Result) -> Iterable[Measurement]:
    """Each number of a result as a metric of that name."""
    return ({"metric": name, "value": float(value)} for name, value in result.items())


def cell_path(folder: Path, identity: Any) -> Path:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return folder / f"{digest[:20]}.npz"


def _keep(path: Path, result: Result) -> None:
    np.savez_compressed(content := io.BytesIO(), **result)
    write_atomically(path, content.getvalue())  # an interrupted write must not pass for a finished cell


def run_grid(
    cells: Sequence[Cell],
    run: Callable[[Cell], Result],
    folder: Path,
    measure: Callable[[Cell, Result], Iterable[Measurement]] = scalars,
    identity: Callable[[Cell], Any] = dict,
    should_run: Callable[[Cell, bool], bool] = lambda cell, kept: not kept,
) -> pd.DataFrame:
    """One table row per measurement of each cell, whether it ran now or was kept in `folder`.

    `identity` returns, as JSON values, all that a cell's result depends on. `measure` is applied to kept
    results too, so a new metric costs no rerun. A cell that is neither kept nor run is left out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    for cell in (progress := tqdm(cells, unit="cell", disable=None)):
        path = cell_path(folder, identity(cell))
        if should_run(cell, path.exists()):
            progress.set_postfix(cell)
            _keep(path, run(cell))
        if path.exists():
            with np.load(path) as kept:
                rows += (cell | measurement for measurement in measure(cell, dict(kept)))
    columns = dict.fromkeys(name for row in rows for name in row if name not in ("metric", "value"))
    return pd.DataFrame(rows, columns=[*columns, "metric", "value"])
