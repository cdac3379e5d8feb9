import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from river import checks, datasets, evaluate, metrics, preprocessing

from tfmcache import StreamClassifier
from tfmcache.adapters.sklearn import SklearnClassifier
from tfmcache.cli import main


def test_river_checks_pass_with_nothing_skipped():
    model = StreamClassifier(budget=64)
    assert not model._unit_test_skips()
    checks.check_estimator(model)


def test_in_a_river_pipeline_with_a_delay():
    model = preprocessing.StandardScaler() | StreamClassifier(delay=9)
    assert (
        evaluate.progressive_val_score(
            datasets.Phishing().take(500), model, metrics.Accuracy(), delay=10
        ).get()
        > 0.85
    )


def test_the_command_gives_what_the_classifier_gives(tmp_path, capsys):
    rows = list(datasets.Phishing().take(300))
    table = pd.DataFrame([x | {"https": f"kind {x['https']}", "label": y} for x, y in rows])
    table.to_csv(path := tmp_path / "stream.csv.gz", index=False)
    assert main(["evaluate", str(path), "--json"]) == 0
    model, hits = StreamClassifier(), []
    for x in table.to_dict("records"):
        y = x.pop("label")
        hits.append(model.predict_one(x) == y)
        model.learn_one(x, y)
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(np.mean(hits[100:]))


@pytest.mark.parametrize("fault", ["missing", "damaged", "bidirectional"])
def test_a_bad_checkpoint_gets_one_line_from_the_command(tmp_path, tiny_checkpoint, capsys, fault):
    (path := tmp_path / "stream.csv").write_text("x,y\n1,a\n2,b\n")
    checkpoint = {
        "missing": "nothing",
        "damaged": path,
        "bidirectional": tiny_checkpoint(mask="bidirectional"),
    }
    assert main(["evaluate", str(path), "--checkpoint", str(checkpoint[fault])]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert {"missing": "no checkpoint file"}.get(fault, fault) in line


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_in_capymoa_with_declared_classes_and_late_labels():
    from capymoa.evaluation import prequential_evaluation, prequential_ssl_evaluation
    from capymoa.stream.generator import SEA, RandomTreeGenerator

    from tfmcache.adapters.capymoa import CapyMOAClassifier

    stream = SEA(instance_random_seed=7)
    prompt = prequential_evaluation(stream, CapyMOAClassifier(stream.get_schema()), max_instances=400)
    late = CapyMOAClassifier(stream.get_schema(), delay=20)
    delayed = prequential_ssl_evaluation(
        stream, late, max_instances=400, delay_length=20, label_probability=1.0
    )
    assert prompt.accuracy() > 78 and delayed.accuracy() > 74

    stream = RandomTreeGenerator(num_classes=7)
    model, instance = CapyMOAClassifier(stream.get_schema()), stream.next_instance()
    assert model.predict_proba(instance) is None
    model.train(instance)
    assert model.predict_proba(instance).tolist() == np.eye(7)[instance.y_index].tolist()


def test_scikit_learn_contract():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"n": random.normal(size=150), "c": random.choice(["u", "v"], 150)})
    X["t"] = pd.date_range("2024-01-01", periods=150)
    y = np.where(X["c"] == "u", "z", "b")
    model = SklearnClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, y)
    model.partial_fit(X[:50], y[:50], classes=["z", "m", "b"]).partial_fit(X[50:100], y[50:100])
    assert model.classes_.tolist() == ["b", "m", "z"] and model.score(X[100:], y[100:]) > 0.95
    probabilities = model.predict_proba(X[100:])
    assert not probabilities[:, 1].any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X[100:]), probabilities)
    np.testing.assert_allclose(
        SklearnClassifier().fit(X[:100], y[:100]).predict_proba(X[100:]), probabilities[:, ::2], atol=1e-5
    )
    with pytest.raises(ValueError, match="feature"):
        model.partial_fit(X[["n"]], y)
    with pytest.raises(ValueError, match="not in classes"):
        model.partial_fit(X[:1], ["other"])
