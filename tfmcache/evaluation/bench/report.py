"""The serving benchmark's report as text, as a figure and in wandb."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

Report = dict[str, Any]
COSTS = ["ms_per_row", "p99_ms", "mean_ms", "peak_mb"]
SCORES = ["accuracy", "kappa_t"]
COLOURS = {"cached": "tab:blue", "reencode": "tab:orange"}


def _table(rows: pd.DataFrame) -> str:
    rows = rows.rename(columns={"ms_per_row": "median_ms"})
    return rows.to_string(index=False, float_format="{:.3f}".format, na_rep="-")


def format_report(report: Report) -> str:
    results = pd.DataFrame(report["results"]).astype({"kappa_t": float})
    first, model, hardware = report["results"][0], report["model"], report["hardware"]
    median = results.pivot(index="budget", columns="path", values="ms_per_row")
    speedups = (median.reencode / median.cached).items()
    lines = [
        f"{report['checkpoint']} ({model['family']}, {model['mask']}, window {model['window']}) "
        f"on {hardware['gpu'] or hardware['cpu']}, {hardware['threads']} torch thread(s)",
        f"stream {report['stream']['name']}: {first['scored']} rows scored after the first "
        f"{report['stream']['start']:,}; No-Change scores {first['no_change']:.3f} on them\n",
        _table(results[["path", "budget", *COSTS, *SCORES, "agreement"]]),
        "\nre-encoded / cached, median time: " + ", ".join(f"{ratio:.1f}x at {b}" for b, ratio in speedups),
    ]
    if laps := report["along_stream"]:
        lines += [f"\nthe cache along the stream, budget {laps[0]['budget']}:"]
        lines += [_table(pd.DataFrame(laps)[["row", *COSTS]])]
    return "\n".join([*lines, f"\npeak_mb is {report['peak_mb_method']}."])


def draw_report(report: Report) -> Figure:
    """Above, the costs and below, the scores by budget; on the right, the cache along the stream."""
    results, laps = pd.DataFrame(report["results"]).astype({"kappa_t": float}), report["along_stream"]
    figure = Figure(figsize=(12 if laps else 8, 6), layout="constrained")
    panels = figure.subplots(2, 3 if laps else 2)
    labels = {"ms_per_row": "ms per row", "peak_mb": "peak MB", "accuracy": "accuracy"}
    for axes, (metric, label) in zip(
        panels[:, :2].flat, (labels | {"kappa_t": "temporal kappa"}).items(), strict=True
    ):
        for path, rows in results.groupby("path"):
            style: dict[str, Any] = {"color": COLOURS[str(path)], "marker": "o", "markersize": 4}
            axes.plot(rows.budget, rows[metric], label=path, **style)
            if metric == "ms_per_row":
                axes.plot(rows.budget, rows.p99_ms, linestyle=":", label=f"{path}, p99", **style)
        axes.set(xscale="log", yscale="log" if metric in COSTS else "linear", ylabel=label)
        axes.set_xlabel("memory budget (rows)")
        axes.set_xticks(results.budget.unique(), map(str, results.budget.unique()))
        axes.set_xticks([], minor=True)
    for axes, metric in zip(panels[:, 2] if laps else (), ("ms_per_row", "peak_mb"), strict=False):
        values = [lap[metric] for lap in laps]
        axes.plot([lap["row"] for lap in laps], values, color=COLOURS["cached"], marker="o", markersize=4)
        axes.set(xlabel=f"rows served at budget {laps[0]['budget']}", ylabel=labels[metric])
        axes.set_ylim(0, 1.5 * max(values))
    for axes in panels.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    hardware, scored = report["hardware"], report["results"][0]["scored"]
    figure.suptitle(
        f"{report['model']['family']} on {report['stream']['name']}, {scored} rows scored; "
        f"{hardware['gpu'] or hardware['cpu']}"
    )
    return figure


def log_report(run: Any, report: Report) -> None:
    """One step per budget, as bench/budget and bench/PATH_METRIC; then bench/table and bench/plot."""
    import wandb

    results = pd.DataFrame(report["results"]).astype({"kappa_t": float})
    for budget, rows in results.groupby("budget"):
        values = {
            f"bench/{row['path']}_{name}": row[name]
            for row in rows.to_dict("records")
            for name in COSTS + SCORES
        }
        run.log({"bench/budget": budget} | values)
    run.log({"bench/table": wandb.Table(dataframe=results), "bench/plot": wandb.Image(draw_report(report))})
