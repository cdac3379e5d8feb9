"""The serving benchmark's report as text, as a figure and in wandb."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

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
    return rows.apply(
        lambda row: f"{row[f'{name}_low']:{sign}.3f} to {row[f'{name}_high']:{sign}.3f}", axis=1
    )


def _paths(report: Report) -> dict[str, pd.DataFrame]:
    return {
        str(path): rows.set_index("budget")
        for path, rows in _frame(report["results"]).groupby("path", sort=False)
    }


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
    reencode, eager, cached = _paths(report).values()
    cache_gain = (reencode.ms_per_row / eager.ms_per_row).map("{:.1f}x".format)
    rows = {
        "the cache's gain, reencode / cached_eager": cache_gain.where(
            reencode.rows_held == eager.rows_held, "-"
        ),
        "the runtime's gain, cached_eager / cached": (eager.ms_per_row / cached.ms_per_row).map(
            "{:.1f}x".format
        ),
        "accuracy, cached - reencode, 95%": _span(cached, "difference", "+"),
    }
    return pd.DataFrame(rows).T


def summary(report: Report) -> pd.DataFrame:
    """One column for each budget, as in the docs."""
    paths, rows = _paths(report), {}
    for path in ("reencode", "cached"):
        rows[f"rows held, {path}"] = paths[path].rows_held.map("{:,}".format)
    for metric, style in (("ms_per_row", "{:.2f}"), ("peak_mb", "{:.1f}")):
        for path, results in paths.items():
            if results[metric].notna().all():
                rows[f"{LABELS[metric]}, {path} ({results.runtime.iloc[0]})"] = results[metric].map(
                    style.format
                )
    for path in ("reencode", "cached"):
        rows[f"accuracy, {path}"] = (
            paths[path].accuracy.map("{:.3f} (".format) + _span(paths[path], "accuracy") + ")"
        )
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
    figure = Figure(figsize=(12 if laps else 9, 6.5), layout="constrained")
    panels = figure.subplots(2, 3 if laps else 2)
    for axes, (metric, label) in zip(panels[:, :2].flat, LABELS.items(), strict=True):
        for path, rows in paths.items():
            name = f"{path}: {rows.runtime.iloc[0]}, up to {rows.rows_held.max():,} rows held"
            axes.plot(rows[metric], "o-", color=COLOURS[path], markersize=4, label=name)
            if metric == "accuracy" and path != "cached_eager":  # which gives the same answers as `cached`
                axes.fill_between(
                    rows.index, rows.accuracy_low, rows.accuracy_high, color=COLOURS[path], alpha=0.15
                )
        axes.set(xscale="log", yscale="log" if metric in COSTS else "linear", ylabel=label)
        axes.set_xlabel("memory budget (rows)")
        axes.set_xticks(rows.index, map(str, rows.index))
        axes.set_xticks([], minor=True)
        if metric in COSTS:
            axes.yaxis.set(
                major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
            )
    for axes, metric in zip(panels[:, 2] if laps else (), ("ms_per_row", "peak_mb"), strict=False):
        for path, rows in _frame(laps).groupby("path"):
            axes.plot(rows.row, rows[metric], "o-", color=COLOURS[str(path)], markersize=4)
        axes.set(xlabel=f"rows served at budget {laps[0]['budget']}", ylabel=LABELS[metric])
        axes.set_ylim(0, 1.5 * _frame(laps)[metric].max())
    for axes in panels.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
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
