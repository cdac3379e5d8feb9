"""study.py, from a config to its table and reports."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfmcache.evaluation.learners import Learner
from tfmcache.evaluation.studies.command import main

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs" / "studies"
BUILT = []


class Mine(Learner):
    """A user's learner: the sign of the sine stream's second column."""

    def __init__(self, task, budget=1, refresh=1, memory="fifo", checkpoint=None):
        BUILT.append(budget)
        self.agreement = 0

    def predict(self, x):
        return np.eye(2)[int(self.agreement * x[1] > 0)]

    def learn(self, x, y):
        self.agreement += x[1] * (2 * y - 1)


MINE = f"{__name__}:Mine"


@pytest.fixture
def study(tmp_path):
    BUILT.clear()

    def run(name, *overrides):
        main(CONFIGS, [name, "streams=sine", f"learners=['{MINE}',majority]", f"out={tmp_path}", *overrides])
        return pd.read_csv(tmp_path / name / "results.csv")

    return run


@pytest.mark.parametrize("name", [path.stem for path in sorted(CONFIGS.glob("*.yaml"))])
def test_each_study_takes_a_users_learner(study, name):
    table = study(name, "limit=2000", "warmup=100", "reports=null")
    assert set(table.learner) == {MINE, "majority"}
    assert table.value.notna().any()


def test_reports_are_written_and_copied_to_the_docs(study, tmp_path):
    table = study("peers", "limit=500", f"docs={tmp_path / 'docs'}")
    accuracy = table[table.metric == "accuracy"].set_index("learner").value
    assert accuracy[MINE] > 0.75 > accuracy["majority"]
    assert f"| {MINE} | {accuracy[MINE]:.3f} |" in (tmp_path / "docs/results/peers.md").read_text()
    assert (tmp_path / "docs/figures/peers_pareto.png").read_bytes().startswith(b"\x89PNG")


def test_the_boundary_follows_the_learner(study, tmp_path):
    table = study("boundary", f"learners=['{MINE}']", "probes=[500]")
    field = table[table.metric == "probability"]
    assert field.groupby(field.x1 > 0).value.mean().sort_values().tolist() == [0, 1]
    assert (tmp_path / "boundary/boundary.png").exists()


def test_cells_are_kept_until_what_they_depend_on_changes(study):
    def built(*overrides):
        BUILT.clear()
        table = study("budget", "limit=200", "vary.budget=[5,6]", "reports=null", *overrides)
        return BUILT.copy(), (table.metric == "accuracy").sum()

    assert built("only=majority") == ([], 1)
    assert built() == ([5, 6], 3)  # Majority has no budget, and runs once
    assert built("warmup=50") == ([], 3)
    assert built("vary.budget=[6,7]") == ([7], 3)
    assert built("vary.budget=8") == ([8], 2)
    assert built("limit=201") == built("delay=1") == built(f"redo=['{MINE}']") == ([5, 6], 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dealy=1", "dealy"),
        ("delay=soon", "delay"),
        ("delay=-1", "0 or more"),
        ("queries=0", "1 or more"),
        ("limit", "key=value"),
        ("learners=[arf", "peers"),
        ("learners=forest", "unknown learner 'forest'"),
        ("learners=absent:Learner", "cannot import"),
        ("options.majority.depth=3", "depth"),
        ("options.extra_trees.depth=3 learners=extra_trees", "depth"),
        ("vary.depth=[1,2]", "takes the option 'depth'"),
        ("streams=nooa", "known streams"),
        ("measures=speed", "unknown measure"),
        ("only=srp", "not among"),
        ("reports.peers.kind=pie", "needs a kind"),
        ("reports.peers.metrik=kappa", "metrik"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_runs(study, override, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stopped:
        study("peers", *override.split())
    assert "\n" not in str(stopped.value) and not BUILT
