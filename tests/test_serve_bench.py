import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from tfmcache.cli import run_command
from tfmcache.errors import InputError
from tfmcache.evaluation.bench.command import main, parse_arguments, prepare
from tfmcache.evaluation.bench.learners import graph_pools_mb, working_mb
from tfmcache.evaluation.bench.measure import (
    Bench,
    accuracy_interval,
    built_in_stream,
    difference_interval,
    parse_budgets,
)
from tfmcache.evaluation.bench.report import draw_report, gains
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay

WINDOW, BUDGETS, ROWS = 24, [12, 24, 96], 20


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint):
    return tiny_checkpoint("nanotabpfn", "sliding", WINDOW)


@pytest.fixture(scope="module")
def outputs(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    options = f"--budgets 12,24,96 --rows {ROWS} --laps 2 --json {folder}/out.json --plot {folder}/out.png"
    main([*options.split(), "--checkpoint", str(checkpoint), "--device", "cpu"])
    return json.loads((folder / "out.json").read_text()), folder


def column(report, path, name):
    return [row[name] for row in report["results"] if row["path"] == path]


def test_a_range_means_the_papers_budgets():
    assert parse_budgets("128..2000") == [128, 250, 500, 1000, 2000]
    assert parse_budgets("200..600") == [200, 250, 500, 600]
    assert parse_budgets("64, 32,64") == [32, 64]


def test_the_default_is_the_papers_model():
    assert prepare(parse_arguments([])).setup.model.config.model == "nanotabpfn"


def test_the_json_and_the_plot_cover_every_path(outputs):
    report, folder = outputs
    for path, runtime in {"reencode": "torch", "cached_eager": "torch", "cached": "onnxruntime"}.items():
        assert column(report, path, "budget") == BUDGETS
        assert column(report, path, "rows_held") == (BUDGETS if path == "reencode" else [12, WINDOW, WINDOW])
        assert column(report, path, "runtime") == [runtime] * 3
        assert column(report, path, "scored") == [ROWS] * 3
    assert all(0 < row["ms_per_row"] <= row["p99_ms"] for row in report["results"])
    assert all(row["accuracy_low"] < row["accuracy"] < row["accuracy_high"] for row in report["results"])
    assert column(report, "cached", "peak_mb") == [None] * 3  # never another runtime's figure
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_legend_fits_the_figure_without_laps(outputs):
    (figure := draw_report(outputs[0] | {"along_stream": []})).draw_without_rendering()
    (legend,) = figure.legends
    assert len(legend.texts) == 3 and 0 < legend.get_window_extent().x0 < figure.bbox.width / 2


def test_the_cache_gets_a_gain_only_against_the_same_rows_and_runtime(outputs):
    reencode, eager = (column(outputs[0], path, "ms_per_row") for path in ("reencode", "cached_eager"))
    expected = [f"{reencode[index] / eager[index]:.1f}x" for index in (0, 1)]
    assert list(gains(outputs[0]).iloc[0]) == [*expected, "-"]


def test_each_path_gives_the_answers_of_its_reference_on_the_same_rows():
    stream, start, budget = built_in_stream(240), 160, 12
    x, y = stream.x, stream.y
    classifier = InContextClassifier(name := "window-only", device="cpu", skim=True)
    reencoded = [
        classifier.fit(x[t - budget : t], y[t - budget : t]).predict(x[[t]])[0] for t in range(start, 240)
    ]
    cached = Replay(name, budget, device="cpu").feed(x, y)[start:].argmax(1)
    right = {
        "reencode": reencoded == y[start:],
        "cached_eager": cached == y[start:],
        "cached": cached == y[start:],
    }
    assert (
        len(set(cached)) == 2 and right["reencode"].mean() != right["cached"].mean()
    )  # or a mix-up would pass

    results = {row["path"]: row for row in Bench(name, "cpu", stream, start, 80).run([budget])["results"]}
    assert {path: row["accuracy"] for path, row in results.items()} == {p: r.mean() for p, r in right.items()}
    assert results["cached"]["agreement"] == np.mean(cached == reencoded)
    gap = right["cached"].mean() - right["reencode"].mean()
    assert results["cached"]["difference_low"] < gap < results["cached"]["difference_high"]


def test_the_baseline_refreshes_once_and_is_as_accurate_as_the_exact_way():
    stream = built_in_stream(700)
    accuracy = {}
    for skim in (False, True):
        classifier = InContextClassifier(device="cpu", skim=skim)
        with mock.patch.object(classifier.model, "refresh", wraps=classifier.model.refresh) as refresh:
            classifier.fit(stream.x[:300], stream.y[:300])
        assert (refresh.call_count == 1) == skim
        accuracy[skim] = np.mean(classifier.predict(stream.x[300:]) == stream.y[300:])
    assert accuracy[True] > max(accuracy[False] - 0.03, 0.8)


def test_intervals_match_scipy_and_cover_the_true_difference():
    random = np.random.default_rng(0)
    for hits in (0, 37, 50):
        expected = binomtest(hits, 50).proportion_ci(method="wilson")
        assert accuracy_interval(np.arange(50) < hits) == pytest.approx(expected, abs=1e-4)
    first, second = random.random((2, 1000, 200)) < np.array([0.8, 0.7])[:, None, None]
    low, high = np.transpose([difference_interval(*pair) for pair in zip(first, second, strict=True)])
    assert np.mean((low < 0.1) & (high > 0.1)) == pytest.approx(0.95, abs=0.02)


def test_a_sliding_caches_memory_is_flat_past_the_window(outputs):
    report = outputs[0]
    below, at, past = column(report, "cached_eager", "peak_mb")
    assert below < at == past
    assert [lap["peak_mb"] for lap in report["along_stream"] if lap["path"] == "cached_eager"] == [at, at]
    _, at, past = column(report, "reencode", "peak_mb")
    assert past > 2 * at


def test_a_causal_cache_grows_with_the_budget_and_its_peak_includes_its_state(tiny_checkpoint):
    report = Bench(tiny_checkpoint("nanotabpfn", "causal"), "cpu", built_in_stream(513), 512, 1).run(
        [128, 512]
    )
    assert column(report, "cached", "rows_held") == [128, 512]
    per_row = 2 * 2 * 9 * 16 * 4 / 2**20  # layers, keys and values, tracks, width, bytes
    small, large = column(report, "cached_eager", "peak_mb")
    assert 128 * per_row < small and 384 * per_row < large - small < 2 * 384 * per_row


def test_working_memory_counts_tensors_that_are_alive_together():
    def work():
        kept = torch.empty(2**20, dtype=torch.uint8)
        for _ in range(5):
            torch.empty(2 * 2**20, dtype=torch.uint8)
        return kept

    assert working_mb(work, torch.device("cpu")) == 1 + 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_memory_leaves_out_the_eager_workspace_and_counts_live_graphs():
    square, before = torch.ones(512, 512, device="cuda"), graph_pools_mb()
    square @ square
    assert working_mb(lambda: square @ square, square.device) == 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        square.repeat(64, 1).sum()
    assert graph_pools_mb() >= before + 64
    del graph
    assert graph_pools_mb() == before


def test_a_class_that_the_scored_rows_lack_is_no_obstacle(checkpoint):
    stream = built_in_stream(400)
    stream.y[5] = 2
    assert len(Bench(checkpoint, "cpu", stream, 12, 3).run([12])["results"]) == 3


def test_a_file_with_text_labels_and_unlabelled_rows_is_served(checkpoint, tmp_path, capsys):
    labels = ["up", "down", "", "up"] * 10
    (tmp_path / "s.csv").write_text("a,b,y\n" + "".join(f"{n},{n % 4},{y}\n" for n, y in enumerate(labels)))
    options = f"--budgets 8 --rows 22 --laps 0 --stream {tmp_path}/s.csv --plot {tmp_path}/out.png"
    main([*options.split(), "--checkpoint", str(checkpoint), "--json", "-"])
    out, err = capsys.readouterr()
    assert "s.csv: 22 rows scored after the first 8" in err and json.loads(out)["stream"]["name"] == "s.csv"
    with pytest.raises(InputError, match="is an input"):
        main([*options.split(), "--json", f"{tmp_path}/s.csv"])
    with pytest.raises(InputError, match="has 30 labelled rows"):
        main([*options.split(), "--checkpoint", str(checkpoint), "--rows", "23"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--budgets 2000..128", "LOW..HIGH"),
        ("--budgets many", "LOW..HIGH"),
        ("--budgets 0,5", "a budget must be"),
        ("--rows 0", "--rows must be"),
        ("--rows few", "invalid int"),
        ("--start 100", "--start must be"),
        ("--plot out.txt", "suffix of a picture"),
        ("--json .", "is a folder"),
        ("--json out.png --plot out.png", "a file each"),
        ("--stream absent.csv", "absent.csv"),
        ("--checkpoint absent", "no checkpoint file"),
        ("--device tpu", "unknown device"),
    ],
)
def test_bad_input_gets_one_line(options, message, capsys):
    assert run_command(main, options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bidirectional_model_is_refused(tiny_checkpoint):
    with pytest.raises(InputError, match="cannot be cached"):
        main(["--checkpoint", str(tiny_checkpoint("nanotabpfn", "bidirectional"))])


def test_it_imports_without_the_optional_libraries():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['wandb', 'river', 'onnxruntime', 'lightning']))"
    code = f"{blocked}; import tfmcache.evaluation.bench.command"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("skim", [False, True])
def test_reencoding_checks_its_rows_and_ignores_the_hosts_default_dtype(checkpoint, skim):
    stream, classifier = built_in_stream(30), InContextClassifier(checkpoint, "cpu", skim)
    expected = classifier.fit(stream.x, stream.y).predict_proba(stream.x)
    with pytest.raises(InputError, match="8 columns"):
        classifier.predict(stream.x[:, :7])
    with pytest.raises(InputError, match="one label for each"):
        classifier.fit(stream.x, stream.y[:, None])
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(classifier.fit(stream.x, stream.y).predict_proba(stream.x), expected)
    finally:
        torch.set_default_dtype(torch.float32)
