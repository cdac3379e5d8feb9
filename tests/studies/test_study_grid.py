"""The grid runner, and the tables and figures over its tidy table."""

import numpy as np
import pandas as pd
import pytest

from tfmcache.evaluation import plots, tables
from tfmcache.evaluation.grid import product, run_grid


def test_an_interrupted_grid_resumes_after_its_last_finished_cell(tmp_path):
    cells, ran = product(mask=["causal", "sliding"], seed=[0, 1]), []

    def run(cell):
        ran.append(cell)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return {"accuracy": cell["seed"] / 2}

    with pytest.raises(KeyboardInterrupt):
        run_grid(cells, run, tmp_path)
    table = run_grid(cells, run, tmp_path)
    assert ran == cells[:3] + cells[2:]
    assert table.to_dict("records") == [
        cell | {"metric": "accuracy", "value": cell["seed"] / 2} for cell in cells
    ]


def tidy(scores, metric="accuracy"):
    return pd.DataFrame(
        {"learner": learner, "stream": f"s{stream}", "metric": metric, "value": value}
        for learner, values in scores.items()
        for stream, value in enumerate(values)
    )


def test_seeds_are_averaged_and_other_axes_are_not():
    cells = product(learner=["a"], stream=["s"], delay=[0, 100], seed=[0, 1])
    table = pd.DataFrame(cells).assign(metric="accuracy", value=[0.8, 0.9, 0.6, 0.6])
    assert tables.pivot(table, "accuracy", digits=2)["s"].to_dict() == {
        "a, delay 0": "0.85 ± 0.07",
        "a, delay 100": "0.60 ± 0.00",
    }
    assert tables.pivot(table, "accuracy", digits=2, best_of=["delay"])["s"].to_dict() == {"a": "0.85 ± 0.07"}


def test_no_mean_is_given_over_missing_streams():
    pivot = tables.pivot(tidy({"whole": [0.5, 0.7], "part": [0.9]}), "accuracy")
    assert tables.markdown(pivot).splitlines()[2:] == [
        "| whole | 0.500 | 0.700 | 0.600 |",
        "| part | 0.900 |  |  |",
    ]


def test_ranks_use_the_exact_two_sided_test_with_holms_correction():
    best = np.linspace(0.8, 0.9, 6)
    steps = np.arange(1, 7) / 100
    ranks = tables.ranks(tidy({"last": best - 2 * steps, "best": best, "second": best - steps}))
    assert ranks.mean_rank.to_dict() == {"best": 1, "second": 2, "last": 3}
    assert ranks.p.iloc[1:].tolist() == pytest.approx([2 / 2**6] * 2)  # six wins of six
    assert ranks.p_holm.iloc[1:].tolist() == pytest.approx([4 / 2**6] * 2)


def test_holms_correction_keeps_the_order_and_stays_below_one():
    assert tables._holm([0.04, 0.01, 0.6, 0.03, 0.7]).tolist() == pytest.approx([0.12, 0.05, 1, 0.12, 1])


def test_paired_intervals_are_scipys():
    from scipy.stats import ttest_rel

    ours, theirs = [0.6, 0.75, 0.9, 0.83], [0.58, 0.7, 0.91, 0.8]
    low, high = ttest_rel(ours, theirs).confidence_interval()
    found = tables.paired(tidy({"hat": theirs, "ours": ours}), ["accuracy"], against="hat").accuracy
    assert found.to_dict() == {"HAT": "0.7475", "ours": f"{(low + high) / 2:+.4f} ± {(high - low) / 2:.4f}"}


def test_oracles_choose_in_hindsight():
    cells = product(learner=["a"], stream=["s"], budget=[1, 2], since_drift=[0, 1, 2, 3, 4])
    table = pd.DataFrame(cells).assign(metric="near_drift_accuracy", value=[9, 1, 0, 1, 0, 9, 0, 1, 0, 0.8])
    found = tables.oracles(table, {"after": [0, 4]}).after
    assert found.iloc[2:].to_dict() == pytest.approx(
        {"best fixed size": 0.5, "oracle with one switch": 0.7, "oracle per window": 0.95}
    )


def test_the_cost_of_queries_is_recovered():
    queries = np.array([1, 10, 100])
    table = pd.DataFrame(
        {"learner": "a", "queries": queries, "metric": "call_ms", "value": 26 + 0.013 * queries}
    )
    assert tables.query_cost(table).loc["a"].tolist() == pytest.approx([26, 13])


def test_the_pareto_plot_compares_on_shared_streams_only():
    accuracy = tidy({"fast": [0.7, 0.1], "beaten": [0.6, 0.1], "good": [0.9]})
    cost = tidy({"fast": [1, 9], "beaten": [2, 9], "good": [3]}, "ms_per_row")
    front, *points = plots.pareto(pd.concat([accuracy, cost], ignore_index=True)).axes[0].lines
    assert front.get_xydata().tolist() == [[1, 0.7], [3, 0.9]]
    assert [point.get_label() for point in points] == ["fast", "beaten", "good"]


def test_a_peer_without_the_varied_option_is_a_level_line():
    table = pd.DataFrame(
        {"learner": ["a", "a", "peer"], "stream": "s", "budget": [10, 100, None], "value": [0.6, 0.8, 0.7]}
    ).assign(metric="accuracy")
    curve, level = plots.lines(table, "budget", "accuracy").axes[0].lines
    assert curve.get_xydata().tolist() == [[10, 0.6], [100, 0.8]]
    assert list(level.get_ydata()) == [0.7, 0.7]
