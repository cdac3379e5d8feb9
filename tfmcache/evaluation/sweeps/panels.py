"""The panels of the dashboard, each with the table or figure that stands for it in a local report."""

from typing import Any, Literal, NamedTuple

from priors.drift import DRIFTS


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
    keys = [f"bench/{path}_{metric}" for path in ("cached", "reencode")]
    return Panel(metric, title, "lines", keys, local, x="bench/budget")


def _against_budget(metric: str) -> dict[str, Any]:
    return _lines(f"bench/{metric}", "budget", xscale="log", yscale="log")


BY_DRIFT = [f"val/accuracy_{drift}" for drift in DRIFTS]
BY_WINDOW = _lines("prior_accuracy", "window", panel="drift", xscale="log")
THROUGHPUT = {"kind": "summary", "metrics": ["train/rows_per_second"]}
BENCH_TABLE = {"kind": "summary", "metrics": ["bench/mean_ms", "bench/cpu_ms_per_row", "bench/agreement"]}

SECTIONS = {
    "Training": [
        Panel("drift", "Accuracy per drift kind", "bars", BY_DRIFT, _pivot("prior_accuracy", "drift")),
        Panel("window", "Accuracy by window", "scatter", ["val/accuracy"], BY_WINDOW, x="window"),
        Panel(
            "validation", "Accuracy on the prior", "lines", ["val/accuracy"], _lines("val/accuracy", "step")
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
