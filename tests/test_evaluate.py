import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfmcache.cli import main
from tfmcache.evaluation.outputs import spreadsheet_text

TABLE = "x,y\n" + "".join(f"{i % 2},{'' if i == 150 else ['low', '=high'][i % 2]}\n" for i in range(300))


@pytest.fixture(autouse=True)
def stream_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(TABLE)


@pytest.fixture
def loaded(monkeypatch):
    """Replaces the model by one that answers with the first feature; lists the settings asked for."""
    settings = []

    def load_replay(*asked):
        settings.append(asked)
        return lambda x, y, tokens: np.where(x[:, :1] == [0, 1], 0.75, 0.25)

    monkeypatch.setattr("tfmcache.evaluation.evaluate.load_replay", load_replay)
    return settings


def test_json_holds_the_scores(loaded, capsys):
    assert main(["evaluate", "in.csv", "--json", "--delay", "1", "--budget", "64", "--device", "cpu"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert loaded == [(None, 64, 1, "cpu")]
    assert (scores["rows"], scores["scored"], scores["unlabelled"]) == (300, 198, 1)
    assert scores["accuracy"] == scores["balanced_accuracy"] == scores["kappa"] == scores["kappa_t"] == 1
    assert scores["no_change"] == 197 / 198  # Two rows back has the same label, except across the gap.
    assert scores["classes"] == ["low", "=high"] and scores["ms_per_row"] > 0


def test_predictions_and_plot(loaded, capsys):
    assert main(["evaluate", "in.csv", "--predictions", "out.csv", "--plot", "out.png"]) == 0
    assert "300 rows read, 199 scored, 1 without a label" in capsys.readouterr().out
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert len(rows) == 301
    assert rows[0] == ["row", "label", "prediction", "probability"]
    assert rows[150:152] == [["150", "'=high", "'=high", "0.750000"], ["151", "", "low", "0.750000"]]
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv", "out.png"]


def test_both_reports_name_the_target_and_the_positive_class(loaded, capsys):
    assert main(["evaluate", "in.csv"]) == main(["evaluate", "in.csv", "--json"]) == 0
    text, brace, rest = capsys.readouterr().out.partition("{")
    scores = json.loads(brace + rest)
    assert "target 'y'" in text and "positive: 'low'" in text
    assert (scores["target"], scores["positive_class"], scores["roc_auc"]) == ("y", "low", 1)
    assert scores["per_class"]["low"] == {"scored": 99, "recall": 1, "roc_auc": 1, "average_precision": 1}


@pytest.mark.parametrize(("label", "rows"), [("same", 200), ("same", 17000), ("", 200)])
def test_a_target_without_two_classes_is_refused(loaded, capsys, label, rows):
    Path("in.csv").write_text("x,remark\n" + f"1,{label}\n" * rows)
    assert main(["evaluate", "in.csv", "--predictions", "out.csv"]) == 1
    out, err = capsys.readouterr()
    assert not out and "the target 'remark' has" in err and not Path("out.csv").exists()


@pytest.mark.parametrize("option", ["--predictions", "--probabilities"])
def test_standard_output_holds_the_table_alone(loaded, capsys, option):
    assert main(["evaluate", "in.csv", option, "out.csv"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "in.csv", option, "-"]) == 0
    out, err = capsys.readouterr()
    assert out == Path("out.csv").read_text() and "accuracy" in err and not Path("-").exists()


def test_probabilities_have_a_column_for_a_class_that_comes_last(loaded):
    Path("in.csv").write_text(TABLE + "1,low\n" * 9000 + "0,late\n")
    assert main(["evaluate", "in.csv", "--probabilities", "out.csv"]) == 0
    lines = Path("out.csv").read_text().splitlines()
    assert lines[:2] == ["row,label,p_low,p_=high,p_late", "1,low,0.75,0.25,0.0"]
    assert lines[-1] == "9301,late,0.75,0.25,0.0"


def test_only_labels_that_a_spreadsheet_would_change_are_marked():
    for label in ["=1+1", "@x", "+1", "-a", "007", "1-2", "1e5", "1.50", "12345678901234567890"]:
        assert spreadsheet_text(label) == f"'{label}"
    for label in ["up", "<=50K", "0", "-1", "2.5", "1st"]:
        assert spreadsheet_text(label) == label


def test_a_short_file_says_that_nothing_was_scored(loaded, capsys):
    Path("in.csv").write_text("x,y\n0,a\n1,b\n")
    assert main(["evaluate", "in.csv", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["accuracy"] is None and "nothing was scored" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv", "absent.csv: No such file"),
        (".", "directory"),
        ("in.csv --target z", "no column is named 'z'"),
        ("in.csv --delay -1", "0 or more"),
        ("in.csv --separator ab", "one character"),
        ("in.csv --encoding klingon", "no text encoding"),
        ("in.csv --predictions ./in.csv", "is an input"),
        ("in.csv --predictions link.csv", "is an input"),
        ("in.csv --predictions absent/out.csv", "folder that exists"),
        ("in.csv --predictions out.png --plot out.png", "a file each"),
        ("in.csv --predictions - --probabilities -", "a file each"),
        ("in.csv --plot out.docx", ".png"),
        ("in.csv --task regression", "line 2: 'low' in the target 'y' is not a finite number"),
        ("in.csv --target x --task regression --probabilities out.csv", "no probabilities"),
        ("in.csv --target x --task regression --checkpoint default", "which default does not do"),
        ("in.csv --task classification --checkpoint regressor", "which regressor does not do"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_loads(loaded, capsys, arguments, message):
    Path("link.csv").symlink_to("in.csv")
    assert main(["evaluate", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1
    assert not loaded and Path("in.csv").read_text() == TABLE


def test_redirected_input_is_not_overwritten(loaded, monkeypatch, capsys):
    with open("in.csv") as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["evaluate", "-", "--predictions", "in.csv"]) == 1
    assert "is an input" in capsys.readouterr().err


def test_a_late_fault_leaves_earlier_predictions_whole(loaded, capsys):
    Path("in.csv").write_text(TABLE + "1,low\n" * 17000 + "1\n")
    Path("out.csv").write_text("earlier")
    assert main(["evaluate", "in.csv", "--predictions", "out.csv"]) == 1
    assert loaded and "line 17302" in capsys.readouterr().err
    assert Path("out.csv").read_text() == "earlier" and len(list(Path().iterdir())) == 2


def test_a_continuous_target_is_scored_as_regression(capsys):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    y = np.where(np.arange(400) == 200, np.nan, 1e9 + 3 * x + noise / 3)
    pd.DataFrame({"x": x, "y": y}).to_csv("in.csv", sep=";", decimal=",", index=False)
    assert main(["evaluate", "in.csv", "--plot", "out.png"]) == 0
    assert "1 without a label; regression" in capsys.readouterr().out and Path("out.png").exists()
    assert main(["evaluate", "in.csv", "--json", "--delay", "3", "--predictions", "out.csv"]) == 0
    scores, rows = json.loads(capsys.readouterr().out), pd.read_csv("out.csv", float_precision="round_trip")
    np.testing.assert_array_equal(rows.target, y)
    assert rows.prediction.isna().tolist() == [True] * 4 + [False] * 396
    rows = rows[103:].dropna()
    assert (scores["task"], scores["scored"]) == ("regression", len(rows))
    assert scores["r2"] > 0.8 > 0.05 > scores["running_mean_r2"] > scores["last_target_r2"]
    assert scores["mae"] == pytest.approx((rows.target - rows.prediction).abs().mean())
    assert scores["coverage"] == pytest.approx(rows.target.between(rows.low, rows.high).mean())


def test_a_target_that_turns_continuous_is_read_again_unless_piped(monkeypatch, capsys):
    monkeypatch.setattr("tfmcache.streams.files.TASK_ROWS", 50)
    monkeypatch.setattr("tfmcache.streams.table.batch_rows", lambda width: 50)
    Path("in.csv").write_text("x,rain\n" + "".join(f"{n},{max(0, n - 120) / 7}\n" for n in range(160)))
    assert main(["evaluate", "in.csv", "--json", "--predictions", "out.csv"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["task"], scores["rows"], len(pd.read_csv("out.csv").low)) == ("regression", 160, 160)
    assert main(["evaluate", "in.csv", "--predictions", "-"]) == 1
    assert "pass --task regression" in capsys.readouterr().err


def test_the_largest_targets_can_be_scored_and_drawn():
    Path("in.csv").write_text("x,y\n" + "".join(f"{n},{n / 7}\n" for n in range(120)) + "1,1e308\n1,-1e308\n")
    assert main(["evaluate", "in.csv", "--json", "--plot", "out.png"]) == 0
