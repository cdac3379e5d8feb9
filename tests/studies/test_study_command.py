"""study.py, from a config to its table and reports."""

import mmap
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfmcache.errors import InputError
from tfmcache.evaluation.learners import Learner
from tfmcache.evaluation.studies import load_study, main

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs" / "studies"
BUILT = []


class Mine(Learner):
    """A user's learner: the sign of the sine stream's second column."""

    def __init__(self, task, budget=1):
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
        main([name, "streams=sine", f"learners=['{MINE}',majority]", f"out={tmp_path}", *overrides])
        return pd.read_csv(tmp_path / name / "results.csv")

    return run


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_study_names_learners_that_take_its_options(path, monkeypatch):
    monkeypatch.setattr("tfmcache.evaluation.studies._fingerprint", str)
    stream = "val_arm" if path.stem == "regression" else "sine"
    study = load_study(path, [f"streams={stream}", "limit=10", "arrivals=false"])
    assert {job.axes["learner"] for job in study.jobs()} == set(study.learners)


def scores(table, metric="accuracy"):
    return table[table.metric == metric].set_index("learner").value


def report(tmp_path, study, name):
    return (tmp_path / study / f"{name}.md").read_text(encoding="utf-8")


def test_the_selector_study_ranks_its_oracles(tmp_path):
    bayes = "{learner: 'tfmcache.evaluation.learners.reencoding:%s', estimator: '%s', refresh: 50}"
    kinds = {"reencode": "Reencoding", "selector": "Selector", "size_vote": "SizeVote"}
    options = [f"options.{k}={bayes % (v, 'sklearn.naive_bayes:GaussianNB')}" for k, v in kinds.items()]
    sizes = ["vary.budget=[50,1000]", "queries=50", "learners=[reencode,selector,size_vote]"]
    main(["selector", *options, *sizes, f"out={tmp_path}"])
    lines = [line.split("|") for line in report(tmp_path, "selector", "selector").splitlines()[2:]]
    around = {line[1].strip(): float(line[2]) for line in lines}
    assert around["oracle per window"] >= around["oracle with one switch"] > around["best fixed size"]
    assert around["best fixed size"] == max(around[f"re-encoding, budget {size}"] for size in (50, 1000))
    assert {"selector", "vote of all sizes"} < around.keys()


def test_variants_of_a_learner_are_compared_in_pairs(tmp_path):
    small = ["learners=[cosine_vote,no decay]", "streams=[sine,val_phishing]", "limit=1200"]
    main(["similarity", *small, f"out={tmp_path}"])
    assert re.search(
        r"no decay \| [+-]0.\d+ ± 0.\d*[1-9]", report(tmp_path, "similarity", "similarity_paired")
    )


def test_a_peer_of_a_regression_gets_intervals_from_its_errors(study):
    peers = "learners=[no_change,river_linear]", "vary.last_target=[false,true]"
    table = study("delay", "streams=val_plant", "limit=1500", "delay=0", "reports=null", *peers)
    found = table.pivot(index=["learner", "last_target"], columns="metric", values="value")
    last, plain, lagged = found.r2
    assert last == pytest.approx(found.last_target_r2.iloc[0]) and lagged > max(last, plain)
    assert found.coverage.between(0.85, 0.93).all()


class Hoarder(Mine):
    def __init__(self, task):
        self.agreement, self.rows = 0, []

    def learn(self, x, y):
        # Fresh pages: the heap may have resident blocks to spare from earlier tests.
        self.rows.append(pages := mmap.mmap(-1, 49_152))
        pages.write(b"1" * len(pages))


def test_memory_growth_and_cost_are_measured(study):
    table = study("costs", f"learners=['{__name__}:Hoarder']", "usd_per_hour=3.6")
    assert scores(table, "kb_per_row").item() == pytest.approx(49.2, rel=0.1)
    assert scores(table, "usd_per_million_rows").item() == pytest.approx(scores(table, "ms_per_row").item())


def test_labels_arrive_when_their_file_says(tmp_path):
    (tmp_path / "late.csv").write_text("id,class\n" + "".join(f"u{n % 2},{n % 2}\n" for n in range(60)))

    def accuracy(before_rows):
        (tmp_path / "late_label_arrives.csv").write_text("\n".join(map(str, ["before_row", *before_rows])))
        small = ["streams=late", "learners=logistic", "vary.lr=1", "warmup=10", f"data={tmp_path}"]
        main(["landing", *small, f"out={tmp_path}"])
        table = pd.read_csv(tmp_path / "landing/results.csv")
        assert "no_change" not in set(table.metric)
        return scores(table).item()

    assert (accuracy(range(4, 64)), accuracy([60] * 60)) == (1, 0.5)
    for wrong in (range(60), range(1, 30), ["soon"] * 60):
        with pytest.raises(InputError, match="late_label_arrives"):
            accuracy(wrong)


def test_reports_are_written_and_copied_to_the_docs(study, tmp_path):
    table = study("peers", "limit=500", f"docs={tmp_path / 'docs'}")
    accuracy = scores(table)
    assert accuracy[MINE] > 0.75 > accuracy["majority"]
    assert f"| {MINE} | {accuracy[MINE]:.3f} |" in (tmp_path / "docs/results/peers.md").read_text()
    assert "| Majority |" in report(tmp_path, "peers", "report")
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
        ("learners=[arf", "flow sequence"),
        ("learners=forest", "unknown learner 'forest'"),
        ("learners=absent:Learner", "cannot import"),
        ("options.majority.depth=3", "depth"),
        ("options.extra_trees.depth=3 learners=extra_trees", "depth"),
        ("vary.depth=[1,2]", "takes the option 'depth'"),
        ("streams=nooa", "known streams"),
        ("streams=val_arm", "Majority does no regression"),
        ("learners=river_linear", "does no classification"),
        ("streams=val_arm measures=windows", "only scores"),
        ("measures=speed", "unknown measure"),
        ("arrivals=true", "sine_label_arrives"),
        ("train=[steps=2]", "either a checkpoint"),
        ("models.small=[steps=2]", "takes the checkpoint"),
        ("only=srp", "not among"),
        ("reports.peers.kind=pie", "needs a kind"),
        ("reports.peers.metrik=kappa", "metrik"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_runs(study, override, message):
    with pytest.raises(InputError, match=message) as stopped:
        study("peers", *override.split())
    assert "\n" not in str(stopped.value) and not BUILT
