"""The serving benchmark's report as text, as a figure and in wandb."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tfmcache.evaluation.plots import AXIS_LABELS, make_panels, tick_at, tick_plainly

Report = dict[str, Any]
COSTS = ["ms_per_row", "p99_ms", "mean_ms", "peak_mb"]
SCORES = ["accuracy", "kappa_t"]
COLOURS = {"reencode": "tab:orange", "cached_eager": "tab:green", "cached": "tab:blue"}
LABELS = {"ms_per_row": "median ms per row", "peak_mb": "peak MB", "accuracy": "accuracy, 95% interval"}
LABELS |= {"kappa_t": "temporal kappa"}


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows)
    return frame.astype({name: float for name in ("peak_mb", "kappa_t") if name in frame})  # None -> NaN


def _text(rows: pd.DataFrame) -> str:
    rows = rows.rename(columns={"ms_per_row": "median_ms"})
    return rows.to_string(index=False, float_format="{:.3f}".format, na_rep="-")


def _span(rows: pd.DataFrame, name: str, sign: str = "") -> pd.Series:
    return rows[f"{name}_low"].combine(rows[f"{name}_high"], f"{{:{sign}.3f}} to {{:{sign}.3f}}".format)


def _paths(report: Report) -> dict[str, pd.DataFrame]:
    return dict(iter(_frame(report["results"]).set_index("budget").groupby("path", sort=False)))


def heading(report: Report) -> str:
    first, model, hardware = report["results"][0], report["model"], report["hardware"]
    return (
        f"{report['checkpoint']} ({model['family']}, {model['mask']}, window {model['window']}) on "
        f"{hardware['gpu'] or hardware['cpu']}, torch {hardware['torch']}, {hardware['threads']} thread(s)\n"
        f"{report['stream']['name']}: {first['scored']} rows scored after the first "
        f"{report['stream']['start']:,}; No-Change scores {first['no_change']:.3f} on them"
    )


def gains(report: Report) -> pd.DataFrame:
    """By budget. The cache is credited only where the re-encoder holds the same rows."""
    (reencode, eager, cached), times = _paths(report).values(), "{:.1f}x".format
    cache = (reencode.ms_per_row / eager.ms_per_row).map(times)
    rows = {
        "the cache's gain, reencode / cached_eager": cache.where(reencode.rows_held == eager.rows_held, "-"),
        "the runtime's gain, cached_eager / cached": (eager.ms_per_row / cached.ms_per_row).map(times),
        "accuracy, cached - reencode, 95%": _span(cached, "difference", "+"),
    }
    return pd.DataFrame(rows).T


def summary(report: Report) -> pd.DataFrame:
    """One column for each budget, as in the docs."""
    paths = _paths(report)
    compared = [(path, paths[path]) for path in ("reencode", "cached")]
    rows = {f"rows held, {path}": own.rows_held.map("{:,}".format) for path, own in compared}
    for metric, style in (("ms_per_row", "{:.2f}"), ("peak_mb", "{:.1f}")):
        for path, own in paths.items():
            if own[metric].notna().all():
                rows[f"{LABELS[metric]}, {path} ({own.runtime.iloc[0]})"] = own[metric].map(style.format)
    for path, own in compared:
        rows[f"accuracy, {path}"] = own.accuracy.map("{:.3f} (".format) + _span(own, "accuracy") + ")"
    return pd.concat([pd.DataFrame(rows).T, gains(report)])


def format_report(report: Report) -> str:
    results = _frame(report["results"])
    results["95% interval"] = _span(results, "accuracy")
    shown = ["path", "runtime", "budget", "rows_held", *COSTS, "accuracy", "95% interval", "kappa_t"]
    parts = [heading(report), _text(results[shown]), gains(report).to_string()]
    if (results.rows_held < results.budget).any():
        parts.append(
            "Past the window the cache holds fewer rows than the re-encoder, so it is given no gain."
        )
    if laps := report["along_stream"]:
        along = _text(_frame(laps)[["path", "row", *COSTS]])
        parts.append(f"Along the stream, at budget {laps[0]['budget']}:\n{along}")
    return "\n\n".join([*parts, f"peak_mb is {report['peak_mb_method']}."])


def draw_report(report: Report) -> Figure:
    """Above, the costs and below, the scores by budget; on the right, the cache along the stream."""
    paths, laps = _paths(report), report["along_stream"]
    figure, listed = make_panels(6 if laps else 4)
    panels = np.reshape(np.array(listed), (2, -1))
    for axes, (metric, label) in zip(panels[:, :2].flat, LABELS.items(), strict=True):
        for path, rows in paths.items():
            name = f"{path}: {rows.runtime.iloc[0]}, up to {rows.rows_held.max():,} rows held"
            axes.plot(rows[metric], "o-", color=COLOURS[path], markersize=4, label=name)
            if metric == "accuracy" and path != "cached_eager":  # which gives the same answers as `cached`
                axes.fill_between(
                    rows.index, rows.accuracy_low, rows.accuracy_high, color=COLOURS[path], alpha=0.15
                )
        axes.set(xscale="log", xlabel=AXIS_LABELS["budget"], ylabel=label)
        tick_at(axes, rows.index)
        if metric in COSTS:
            axes.set_yscale("log")
            tick_plainly(axes.yaxis)
    for axes, metric in zip(panels[:, 2] if laps else (), ("ms_per_row", "peak_mb"), strict=False):
        for path, rows in _frame(laps).groupby("path"):
            axes.plot(rows.row, rows[metric], "o-", color=COLOURS[str(path)], markersize=4)
        axes.set(xlabel=f"rows served at budget {laps[0]['budget']}", ylabel=LABELS[metric])
        axes.set_ylim(0, 1.5 * _frame(laps)[metric].max())
    figure.legend(handles=panels[0, 0].lines, loc="outside lower center", frameon=False, fontsize=9)
    figure.suptitle(heading(report), fontsize=10, parse_math=False)  # a file's name may hold dollar signs
    return figure


def log_report(run: Any, report: Report) -> None:
    """One step per budget, as bench/budget and bench/PATH_METRIC; then bench/table and bench/plot."""
    import wandb

    results = _frame(report["results"])
    for budget, rows in results.groupby("budget"):
        values = {
            f"bench/{row['path']}_{name}": row[name]
            for row in rows.to_dict("records")
            for name in COSTS + SCORES
        }
        run.log({"bench/budget": budget} | values)
    run.log({"bench/table": wandb.Table(dataframe=results), "bench/plot": wandb.Image(draw_report(report))})
