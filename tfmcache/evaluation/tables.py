"""Summaries of a tidy table: columns for the axes, then `metric` and `value`.

An axis that varies and is not named in a call is never averaged away: it joins the series' name.
Only `seed` is averaged.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tfmcache.errors import InputError
from tfmcache.evaluation.learners.registry import LEARNERS


class TooFewResults(InputError):
    """The table lacks what a report needs."""


def select(table: pd.DataFrame, metrics: Sequence[str], apart: Sequence[str] = ()) -> pd.DataFrame:
    """The rows of these metrics, with a `series` column that names them by every axis but those `apart`."""
    rows = table[table.metric.isin(metrics)]
    if missing := [name for name in (*metrics, *apart) if name not in {*rows.metric.unique(), *rows}]:
        raise TooFewResults(f"the results hold no {', '.join(missing)}")
    axes = rows.drop(columns=["metric", "value", "seed", *apart], errors="ignore").dropna(axis=1, how="all")
    named = [name for name in axes if axes[name].nunique(dropna=False) > 1]
    if "learner" in axes and "learner" not in named and "model" not in named:
        named.insert(0, "learner")
    labels = [
        ", ".join(label(name, row[name]) for name in named if pd.notna(row[name]))
        for row in rows.to_dict("records")
    ]
    return rows.assign(series=labels)


def label(axis: str, value: object) -> str:
    """A name speaks for itself; a number needs its axis."""
    if isinstance(value, str):
        return LEARNERS[value].title if axis == "learner" and value in LEARNERS else value
    if isinstance(value, bool | np.bool_):
        return "no " * (not value) + axis.replace("_", " ")
    return f"{axis} {value:g}" if isinstance(value, float) else f"{axis} {value}"


def _titled(series: str) -> str:
    """A series as a config names it -> as a table does."""
    learner, comma, rest = series.partition(", ")
    return label("learner", learner) + comma + rest


def _wide(rows: pd.DataFrame, columns: str, statistic: str = "mean") -> pd.DataFrame:
    wide = rows.groupby(["series", columns]).value.agg(statistic).unstack()
    return wide.reindex(index=rows.series.unique(), columns=rows[columns].dropna().unique()).rename_axis("")


def pivot(
    table: pd.DataFrame, metric: str, columns: str = "stream", digits: int = 3, best_of: Sequence[str] = ()
) -> pd.DataFrame:
    """One metric across an axis, as mean ± deviation over seeds; across streams, with their mean."""
    if best_of:  # the highest value over these axes, in hindsight
        others = [name for name in table if name not in (*best_of, "value")]
        table = table.groupby(others, dropna=False, sort=False).value.max().reset_index()
    rows = select(table, [metric], [columns])
    mean, deviation = _wide(rows, columns), _wide(rows, columns, "std")
    if columns == "stream" and mean.shape[1] > 1:
        mean["mean"], deviation["mean"] = mean.mean(axis=1, skipna=False), np.nan
    text = mean.map(lambda value: "" if pd.isna(value) else f"{value:.{digits}f}")
    text += deviation.map(lambda value: "" if pd.isna(value) else f" ± {value:.{digits}f}")
    return text.rename(columns=lambda value: label(columns, value))


def summary(table: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Several metrics side by side."""
    return _wide(select(table, metrics), "metric")[list(metrics)]


def beside_quoted(table: pd.DataFrame, quoted: Mapping[str, Mapping[str, float]]) -> pd.DataFrame:
    """Measured accuracy against published figures, given as series -> stream -> accuracy."""
    measured = _wide(select(table, ["accuracy"], ["stream"]), "stream").stack()
    published = pd.DataFrame(quoted).rename(columns=_titled).T.stack()
    both = pd.concat({"measured": measured, "quoted": published}, axis=1, join="inner")
    both.index = pd.Index([", ".join(names) for names in both.index], name="")
    return both.assign(difference=both.measured - both.quoted)


def paired(table: pd.DataFrame, metrics: Sequence[str], against: str, digits: int = 4) -> pd.DataFrame:
    """Each series' mean difference from one of them, with a 95% t-interval over the streams that all ran."""
    from scipy.stats import t

    rows, columns = select(table, metrics, ["stream"]), {}
    baseline = against if against in set(rows.series) else _titled(against)
    for metric in metrics:
        scores = _wide(rows[rows.metric == metric], "stream").dropna(axis=1)
        if baseline not in scores.index or scores.shape[1] < 2:
            raise TooFewResults(f"pairs need {baseline} among {list(scores.index)}, and two shared streams")
        differences = scores - scores.loc[baseline]
        margins = differences.sem(axis=1) * t.ppf(0.975, scores.shape[1] - 1)
        texts = differences.mean(axis=1).combine(margins, lambda d, m: f"{d:+.{digits}f} ± {m:.{digits}f}")
        columns[metric] = texts.mask(texts.index == baseline, f"{scores.loc[baseline].mean():.{digits}f}")
    return pd.DataFrame(columns)


def oracles(table: pd.DataFrame, spans: Mapping[str, Sequence[int]]) -> pd.DataFrame:
    """Accuracy over spans of rows since a drift, beside the best choices of budget in hindsight."""
    rows, columns = select(table, ["near_drift_accuracy"], ["since_drift"]), {}
    if "budget" not in rows or rows.stream.nunique() > 1:
        raise TooFewResults("oracles need one stream, and learners whose budget varies")
    for name, (start, stop) in spans.items():
        windows = _wide(rows[rows.since_drift.between(start, stop, "right")], "since_drift")
        fixed = windows.loc[rows[rows.budget.notna()].series.unique()].to_numpy()  # (sizes, windows)
        before = np.pad(fixed.cumsum(1), [(0, 0), (1, 0)])  # the sum of the windows before each switch
        columns[name] = windows.mean(axis=1).to_dict() | {
            "best fixed size": fixed.mean(1).max(),
            "oracle with one switch": (before.max(0) + (before[:, -1:] - before).max(0)).max()
            / fixed.shape[1],
            "oracle per window": fixed.max(0).mean(),
        }
    return pd.DataFrame(columns)


def _holm(p: Sequence[float]) -> np.ndarray:
    order = np.argsort(p)
    return np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1)).clip(max=1)[order.argsort()]


def ranks(table: pd.DataFrame, metric: str = "accuracy", higher_is_better: bool = True) -> pd.DataFrame:
    """Mean ranks over the streams that every series ran, and Holm-corrected tests against the best."""
    from scipy.stats import wilcoxon

    scores = _wide(select(table, [metric], ["stream"]), "stream").dropna(axis=1)
    if min(scores.shape) < 2:
        raise TooFewResults("ranks need two learners that share two streams")
    mean_rank = scores.rank(ascending=not higher_is_better).mean(axis=1).sort_values()
    best, *others = mean_rank.index
    # Two-sided; exact up to 50 streams, and with ties by enumeration up to 13.
    differences = [scores.loc[best] - scores.loc[other] for other in others]
    p = [wilcoxon(difference).pvalue if difference.any() else 1.0 for difference in differences]
    return pd.DataFrame(
        {
            "streams": scores.shape[1],
            metric: scores.mean(axis=1)[mean_rank.index],
            "mean_rank": mean_rank,
            "p": [np.nan, *p],
            "p_holm": [np.nan, *_holm(p)],
        }
    )


def query_cost(table: pd.DataFrame) -> pd.DataFrame:
    """The least-squares fit t(q) = A + q·gamma of the time of one call with q queries."""
    fits = {}
    for series, rows in select(table, ["call_ms"], ["queries"]).groupby("series", sort=False):
        if rows.queries.nunique() < 2:
            raise TooFewResults("the fit needs two values of queries")
        gamma, fixed = np.polyfit(rows.queries, rows.value, 1)
        fits[series] = {"A_ms": fixed, "gamma_us": 1000 * gamma}
    return pd.DataFrame(fits).T.rename_axis("")


def markdown(table: pd.DataFrame) -> str:
    def text(value: object) -> str:
        if isinstance(value, float):
            return "" if np.isnan(value) else f"{value:.3f}"
        return str(value).replace("|", "\\|")

    lines = [["", *table.columns], ["---", *["---:"] * table.shape[1]], *table.itertuples()]
    return "".join(f"| {' | '.join(map(text, line))} |\n" for line in lines)
