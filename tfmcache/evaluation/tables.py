"""Summaries of a tidy table: columns for the axes, then `metric` and `value`.

An axis that varies and is not named in a call is never averaged away: it joins the series' name.
Only `seed` is averaged.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from tfmcache.errors import InputError


class TooFewResults(InputError):
    """The table lacks what a report needs."""


def select(table: pd.DataFrame, metrics: Sequence[str], apart: Sequence[str] = ()) -> pd.DataFrame:
    """The rows of these metrics, with a `series` column that names them by every axis but those `apart`."""
    rows = table[table.metric.isin(metrics)]
    if missing := [name for name in metrics if name not in set(rows.metric)] + [
        name for name in apart if name not in rows
    ]:
        raise TooFewResults(f"the results hold no {', '.join(missing)}")
    axes = rows.drop(columns=["metric", "value", "seed", *apart], errors="ignore").dropna(axis=1, how="all")
    named = [name for name in axes if name == "learner" or axes[name].nunique(dropna=False) > 1]
    labels = [
        ", ".join(label(name, row[name]) for name in named if pd.notna(row[name]))
        for row in rows.to_dict("records")
    ]
    return rows.assign(series=labels)


def label(axis: str, value: object) -> str:
    """A name speaks for itself; a number needs its axis."""
    if isinstance(value, str):
        return value
    return f"{axis} {value:g}" if isinstance(value, float) else f"{axis} {value}"


def _wide(rows: pd.DataFrame, columns: str, statistic: str = "mean") -> pd.DataFrame:
    wide = rows.groupby(["series", columns]).value.agg(statistic).unstack()
    return wide.reindex(index=rows.series.unique(), columns=rows[columns].dropna().unique()).rename_axis("")


def pivot(table: pd.DataFrame, metric: str, columns: str = "stream", digits: int = 3) -> pd.DataFrame:
    """One metric across an axis, as mean ± deviation over seeds; across streams, with their mean."""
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
    published = pd.DataFrame(quoted).T.stack()
    both = pd.concat({"measured": measured, "quoted": published}, axis=1, join="inner")
    both.index = pd.Index([", ".join(names) for names in both.index], name="")
    return both.assign(difference=both.measured - both.quoted)


def ranks(table: pd.DataFrame, metric: str = "accuracy", higher_is_better: bool = True) -> pd.DataFrame:
    """Mean ranks over the streams that every series ran, and Holm-corrected tests against the best."""
    from scipy.stats import wilcoxon
    from statsmodels.stats.multitest import multipletests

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
            "p_holm": [np.nan, *multipletests(p, method="holm")[1]],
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
        return str(value) if not isinstance(value, float) else "" if np.isnan(value) else f"{value:.3f}"

    lines = [["", *table.columns], ["---", *["---:"] * table.shape[1]], *table.itertuples()]
    return "".join(f"| {' | '.join(map(text, line))} |\n" for line in lines)
