import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tfmcache.errors import InputError
from tfmcache.evaluation.bench.command import main
from tfmcache.evaluation.bench.measure import Bench, built_in_stream, parse_budgets
from tfmcache.evaluation.bench.peak_memory import peak_mb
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


def test_the_json_and_the_plot_cover_both_paths(outputs):
    report, folder = outputs
    for path in ("cached", "reencode"):
        assert column(report, path, "budget") == BUDGETS
        assert column(report, path, "scored") == [ROWS] * 3
    assert all(0 < row["ms_per_row"] <= row["p99_ms"] for row in report["results"])
    assert report["hardware"]["cpu"] and "fast=False" in report["peak_mb_method"]
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_both_paths_are_scored_on_the_same_rows(outputs, checkpoint):
    stream, rows = built_in_stream(96 + ROWS), range(96, 96 + ROWS)
    x, y = stream.x, stream.y
    cached = Replay(checkpoint, 12, device="cpu").feed(x, y)[96:].argmax(1)
    classifier = InContextClassifier(checkpoint, "cpu")
    reencoded = [classifier.fit(x[t - 12 : t], y[t - 12 : t]).predict(x[t : t + 1])[0] for t in rows]
    assert column(outputs[0], "cached", "accuracy")[0] == pytest.approx(np.mean(cached == y[96:]))
    assert column(outputs[0], "reencode", "accuracy")[0] == pytest.approx(np.mean(reencoded == y[96:]))
    assert column(outputs[0], "cached", "agreement")[0] == pytest.approx(np.mean(cached == reencoded))


def test_only_the_caches_memory_is_flat_past_the_window(outputs):
    report = outputs[0]
    below, at, past = column(report, "cached", "peak_mb")
    assert below < at == past
    assert [lap["peak_mb"] for lap in report["along_stream"]] == [at, at]
    _, at, past = column(report, "reencode", "peak_mb")
    assert past > 2 * at


def test_the_caches_peak_includes_its_state(tiny_checkpoint):
    bench = Bench(tiny_checkpoint("nanotabpfn", "causal"), "cpu", built_in_stream(513), 512, 1)
    keys_and_values = 2 * 2 * 9 * 512 * 16 * 4 / 2**20  # layers, both, tracks, rows, width, bytes
    assert keys_and_values < bench.cached(512)[1]["peak_mb"] < 2 * keys_and_values


def test_the_peak_counts_weights_and_tensors_that_are_alive_together():
    def work():
        kept = torch.empty(2**20, dtype=torch.uint8)
        for _ in range(5):
            torch.empty(2 * 2**20, dtype=torch.uint8)
        return kept

    assert peak_mb(work, torch.nn.Linear(512, 512, bias=False), torch.device("cpu")) == 1 + 1 + 2


def test_a_file_with_text_labels_and_unlabelled_rows_is_served(checkpoint, tmp_path, capsys):
    labels = ["up", "down", "", "up"] * 10
    (tmp_path / "s.csv").write_text("a,b,y\n" + "".join(f"{n},{n % 4},{y}\n" for n, y in enumerate(labels)))
    options = f"--budgets 8 --rows 22 --laps 0 --stream {tmp_path}/s.csv --plot {tmp_path}/out.png"
    main([*options.split(), "--checkpoint", str(checkpoint)])
    assert "s.csv: 22 rows scored after the first 8" in capsys.readouterr().out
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
        ("--stream absent.csv", "absent.csv"),
        ("--checkpoint absent", "no checkpoint file"),
        ("--device tpu", "unknown device"),
    ],
)
def test_bad_input_gets_one_line(options, message):
    with pytest.raises(InputError, match=message) as stopped:
        main(options.split())
    assert "\n" not in stopped.value.code


def test_a_bidirectional_model_is_refused(tiny_checkpoint):
    with pytest.raises(InputError, match="cannot be cached"):
        main(["--checkpoint", str(tiny_checkpoint("nanotabpfn", "bidirectional"))])


def test_it_imports_without_the_optional_libraries():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['wandb', 'river', 'onnxruntime', 'lightning']))"
    code = f"{blocked}; import tfmcache.evaluation.bench.command"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
