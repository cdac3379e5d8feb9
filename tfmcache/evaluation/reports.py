"""Write the tables and figures that a config asks of a tidy table."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from tfmcache.errors import InputError
from tfmcache.evaluation import plots, tables

Reports = Mapping[str, Mapping[str, Any]]  # file name -> "kind", filters and the arguments of that kind
FILTERS = {"where": True, "without": False}
TABLES = (tables.pivot, tables.summary, tables.paired, tables.beside_quoted, tables.ranks, tables.oracles)
KINDS: dict[str, Callable[..., pd.DataFrame | Figure]] = {
    make.__name__: make for make in (*TABLES, tables.query_cost, plots.lines, plots.pareto, plots.boundaries)
}


def _arguments(report: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in report.items() if key not in ("kind", "title", "optional", *FILTERS)}


def check_reports(reports: Reports) -> None:
    """Refuse a mistyped report before hours are spent on its grid."""
    for name, report in reports.items():
        if report.get("kind") not in KINDS:
            raise InputError(f"the report {name} needs a kind from {', '.join(KINDS)}")
        try:
            inspect.signature(KINDS[report["kind"]]).bind(None, **_arguments(report))
        except TypeError as error:
            raise InputError(f"the report {name}: {error}") from error


def _filtered(table: pd.DataFrame, report: Mapping[str, Any]) -> pd.DataFrame:
    """`where` keeps the listed values of an axis, and `without` drops them."""
    for key, wanted in FILTERS.items():
        for axis, values in report.get(key, {}).items():
            if axis not in table:
                raise tables.TooFewResults(f"the results hold no {axis}")
            table = table[table[axis].isin(values) == wanted]
    return table


def write_reports(table: pd.DataFrame, reports: Reports, folder: Path) -> None:
    """Write NAME.md for each table, which is also printed, NAME.png for each figure, and all as report.md."""
    page = [f"# {folder.name}\n"]
    for name, report in reports.items():
        text, picture = folder / f"{name}.md", folder / f"{name}.png"
        for stale in (text, picture):
            stale.unlink(missing_ok=True)
        try:
            made = KINDS[report["kind"]](_filtered(table, report), **_arguments(report))
        except tables.TooFewResults as error:
            if not report.get("optional"):
                print(f"\n{name}: left out, since {error}")
            continue
        page.append(f"## {report.get('title', name)}\n")
        if isinstance(made, Figure):
            made.savefig(picture, dpi=110)
            page.append(f"![]({picture.name})\n")
        else:
            page.append(tables.markdown(made))
            text.write_text(page[-1], encoding="utf-8")
            print(f"\n{name}\n{made.to_string(float_format='{:.3f}'.format, na_rep='', index_names=False)}")
    (folder / "report.md").write_text("\n".join(page), encoding="utf-8")
