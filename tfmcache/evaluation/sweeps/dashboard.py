"""The panels of a sweep, for its local report and as a wandb workspace.

python -m tfmcache.evaluation.sweeps.dashboard ENTITY [PROJECT]
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from priors.drift import DRIFTS
from tfmcache.cli import Parser, run_command


class Panel(NamedTuple):
    name: str  # of its file in a report
    title: str
    chart: Literal["bars", "lines", "scatter", "table", "picture"]  # in the dashboard
    keys: list[str]  # the names that runs log
    local: dict[str, Any]  # as in evaluation/reports.py
    x: str = "step"  # in the dashboard


def _pivot(metric: str, columns: str, digits: int = 3) -> dict[str, Any]:
    return {"kind": "pivot", "metric": metric, "columns": columns, "digits": digits}


def _lines(metric: str, x: str, **options: str) -> dict[str, Any]:
    return {"kind": "lines", "metric": metric, "x": x, **options}


def _bench(metric: str, title: str, local: dict[str, Any]) -> Panel:
    keys = [f"bench/{path}_{metric}" for path in ("reencode", "cached_eager", "cached")]
    return Panel(metric, title, "lines", keys, local, x="bench/budget")


def _against_budget(metric: str) -> dict[str, Any]:
    return _lines(f"bench/{metric}", "budget", xscale="log", yscale="log")


ACCURACIES = ["val_split/accuracy", "val/accuracy"]  # a run logs one; a scatter plot shows the first
BY_DRIFT = [f"{name}_{drift}" for name in ACCURACIES for drift in DRIFTS]
BY_WINDOW = _lines("prior_accuracy", "window", panel="drift", xscale="log")
THROUGHPUT = {"kind": "summary", "metrics": ["train/rows_per_second"]}
BENCH_TABLE = {"kind": "summary", "metrics": ["bench/mean_ms", "bench/cpu_ms_per_row", "bench/agreement"]}

SECTIONS = {
    "Training": [
        Panel("drift", "Accuracy per drift kind", "bars", BY_DRIFT, _pivot("prior_accuracy", "drift")),
        Panel("window", "Accuracy by window", "scatter", ACCURACIES, BY_WINDOW, x="window"),
        Panel(
            "validation", "Accuracy on the prior", "lines", ACCURACIES, _lines("validation_accuracy", "step")
        ),
        Panel("loss", "Training loss", "lines", ["train/loss"], _lines("train/loss", "step")),
        Panel("throughput", "Training rows per second", "bars", ["train/rows_per_second"], THROUGHPUT),
    ],
    "Transfer": [
        Panel(name, title, "bars", [f"transfer/{name}"], _pivot(f"transfer/{name}", "stream"))
        for name, title in {
            "accuracy": "Accuracy per stream",
            "kappa_t": "Temporal kappa per stream",
            "no_change": "No-Change on the same rows",
            "majority": "Majority on the same rows",
        }.items()
    ],
    "Serving": [
        _bench("ms_per_row", "Median ms per row", _pivot("bench/ms_per_row", "budget", 2)),
        _bench("p99_ms", "p99 ms per row", _pivot("bench/p99_ms", "budget", 2)),
        _bench("peak_mb", "Peak MB", _pivot("bench/peak_mb", "budget", 2)),
        _bench("accuracy", "Accuracy", _pivot("bench/accuracy", "budget")),
        _bench("kappa_t", "Temporal kappa", _pivot("bench/kappa_t", "budget")),
        Panel("table", "Benchmark table", "table", ["bench/table"], BENCH_TABLE),
        Panel("plot", "Benchmark plot", "picture", ["bench/plot"], _against_budget("ms_per_row")),
    ],
}
REPORTS = {
    f"{section.lower()}_{panel.name}": panel.local | {"title": panel.title, "optional": True}
    for section, panels in SECTIONS.items()
    for panel in panels
}


def _chart(panel: Panel) -> Any:
    import wandb_workspaces.reports.v2 as charts

    keys: list[Any] = panel.keys
    match panel.chart:
        case "bars":
            return charts.BarPlot(title=panel.title, metrics=keys)
        case "lines":
            return charts.LinePlot(title=panel.title, x=panel.x, y=keys, log_x=panel.x != "step")
        case "scatter":
            return charts.ScatterPlot(title=panel.title, x=charts.Config(panel.x), y=keys[0], log_x=True)
        case "table":
            return charts.WeavePanelSummaryTable(table_name=keys[0])
        case "picture":
            return charts.MediaBrowser(title=panel.title, media_keys=keys)


def build_workspace(entity: str, project: str) -> Any:
    """Needs no server until it is saved."""
    from wandb_workspaces.workspaces import Section, Workspace

    sections = [
        Section(name=name, panels=[_chart(panel) for panel in panels], is_open=True)
        for name, panels in SECTIONS.items()
    ]
    return Workspace(entity=entity, project=project, name="tfmcache sweeps", sections=sections)


def main(arguments: Sequence[str]) -> None:
    parser = Parser(description="Save the sweeps' dashboard as a view of a wandb project.")
    parser.add_argument("entity", help="your wandb user or team")
    parser.add_argument("project", nargs="?", default="tfmcache")
    options = parser.parse_args(arguments)
    build_workspace(options.entity, options.project).save()


if __name__ == "__main__":
    sys.exit(run_command(main))
