"""Figures drawn from a tidy table; series are named as in `tables`."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tfmcache.evaluation.tables import label, select

AXIS_LABELS = {
    "budget": "memory budget (rows)",
    "delay": "label delay (rows)",
    "refresh": "rows between refits",
    "queries": "queries per call",
    "call_ms": "ms per call",
    "window_accuracy": "accuracy",
    "early_accuracy": "accuracy",
    "drift_accuracy": "accuracy",
    "since_drift": "rows since the drift",
    "cpu_ms_per_row": "CPU ms per row",
}


def _axis_label(name: str) -> str:
    return AXIS_LABELS.get(name, name.replace("_", " "))


def make_panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 2 if count == 4 else 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(3 + 3.6 * columns, 0.6 + 3 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def tick_at(axes: Axes, ticks: Any) -> None:
    axes.set_xticks(ticks, [tick if isinstance(tick, str) else f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)


def tick_plainly(axis: Any) -> None:
    """1, 2, 5, 10 on a logarithmic axis."""
    axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")


def _styles(rows: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """A series keeps its colour and marker from panel to panel."""
    colours = colormaps["tab10"]
    return {
        series: {"color": colours(index % 10), "marker": "os^D"[index // 10 % 4], "label": series}
        for index, series in enumerate(rows.series.unique())
    }


def _legend(figure: Figure) -> None:
    handles = {
        line.get_label(): line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]
    }
    if handles:
        figure.legend(handles=handles.values(), loc="outside right upper", frameon=False)


def lines(
    table: pd.DataFrame,
    x: str,
    metric: str,
    panel: str | None = None,
    xscale: str = "linear",
    yscale: str = "linear",
) -> Figure:
    """A metric against an axis, one panel per stream or value of `panel`; a band spans the seeds."""
    filled = table[table.metric == metric].dropna(axis=1, how="all")
    panel = panel or next((axis for axis in ("stream", "config") if axis in filled), "metric")
    rows = select(table, [metric], [x, panel])
    figure, panels = make_panels(rows[panel].nunique())
    styles = _styles(rows)
    for axes, (title, part) in zip(panels, rows.groupby(panel, sort=False), strict=True):
        for series, points in part.groupby("series", sort=False):
            style = styles[series]
            if points[x].isna().all():  # a peer that has no such option
                axes.axhline(points.value.mean(), linestyle="--", color=style["color"], label=series)
                continue
            spread = points.groupby(x).value.agg(["mean", "min", "max"])
            axes.plot(spread.index, spread["mean"], markersize=4 * (len(spread) < 15), linewidth=1.3, **style)
            axes.fill_between(
                spread.index, spread["min"], spread["max"], color=style["color"], alpha=0.15, lw=0
            )
        axes.set_title(label(panel, title))
        axes.set(xlabel=_axis_label(x), ylabel=_axis_label(metric), xscale=xscale, yscale=yscale)
        if 1 < len(ticks := part[x].dropna().unique()) < 8:
            tick_at(axes, ticks)
        elif xscale == "linear":
            axes.locator_params(axis="x", nbins=5)
    _legend(figure)
    return figure


def pareto_front(cost: pd.Series, score: pd.Series) -> pd.Index:
    """The series that no other beats on both counts, cheapest first."""
    ordered = pd.DataFrame({"cost": cost, "loss": -score}).sort_values(["cost", "loss"])
    return ordered.index[ordered.loss < ordered.loss.cummin().shift(fill_value=np.inf)]


def pareto(table: pd.DataFrame, cost: str = "ms_per_row", metric: str = "accuracy") -> Figure:
    """Score against cost, both averaged over the streams that every series ran."""
    rows = select(table, [cost, metric], ["stream"])
    shared = rows.groupby("stream").series.transform("nunique") == rows.series.nunique()
    rows = select(table.loc[rows.index[shared]], [cost, metric], ["stream"])
    means = rows.groupby(["series", "metric"]).value.mean().unstack()
    figure, [axes] = make_panels(1)
    figure.set_size_inches(7.5, 4.2)
    front = means.loc[pareto_front(means[cost], means[metric])]
    axes.step(front[cost], front[metric], where="post", color="0.6", linewidth=1)
    for series, style in _styles(rows).items():
        axes.plot(means[cost][series], means[metric][series], linestyle="", markersize=8, **style)
    streams = rows.stream.unique()
    title = ", ".join(streams) if len(streams) < 5 else f"mean of {len(streams)} streams"
    axes.set(xscale="log", xlabel=_axis_label(cost), ylabel=_axis_label(metric), title=title)
    tick_plainly(axes.xaxis)
    axes.margins(0.1)
    _legend(figure)
    return figure


def boundaries(table: pd.DataFrame) -> Figure:
    """Each series' probability of class 1 over the first two columns, under the newest labelled rows."""
    rows = select(table, ["probability", "label"], ["row", "x0", "x1"])
    names, times = list(rows.series.unique()), sorted(rows.row.unique())
    figure = Figure(figsize=(1.2 + 2 * len(times), 0.4 + 1.9 * len(names)), layout="constrained")
    panels = figure.subplots(len(names), len(times), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    colours = {"cmap": "RdBu", "vmin": 0, "vmax": 1}
    for (series, row), part in rows.groupby(["series", "row"]):
        axes = panels[names.index(series), times.index(row)]
        field = part[part.metric == "probability"].pivot_table(index="x1", columns="x0", values="value")
        mesh = axes.pcolormesh(field.columns, field.index, field, alpha=0.7, **colours)
        points = part[part.metric == "label"]
        axes.scatter(
            points.x0, points.x1, c=points.value, s=12, edgecolors="white", linewidths=0.4, **colours
        )
        panels[0, times.index(row)].set_title(f"after row {row:,.0f}", fontsize=10)
        panels[names.index(series), 0].set_ylabel(series)
    figure.colorbar(mesh, ax=panels, label="probability of class 1", shrink=0.6, aspect=30)
    return figure
