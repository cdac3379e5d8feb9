"""`make gpu`, at toy size on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHIPPED = ["default", "window-only", "nanotabpfn", "nanotabpfn-causal", "nanotabicl"]


def run(*arguments):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--toy", "--device=cpu", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_failed_part_stops_no_other_and_the_next_run_does_only_what_is_left(tmp_path):
    stream, out = tmp_path / "stream.csv", tmp_path / "out"
    first = run("bench-default", "exactness", "replay", "--one", f"--stream={stream}", f"--out={out}")
    assert first.returncode == 1 and "these parts failed: bench-default" in first.stderr
    assert list(json.loads((out / "results.json").read_text())) == ["exactness"]

    stream.write_text("x,y\n" + "".join(f"{n % 7},{n % 7 > 2}\n" for n in range(40)))
    second = run(f"--stream={stream}", f"--out={out}")
    assert second.returncode == 0, second.stderr
    assert "exactness: done" not in second.stdout and "pool: done" in second.stdout
    results, tables = json.loads((out / "results.json").read_text()), (out / "tables.md").read_text()
    for name in SHIPPED:
        assert results[f"bench-{name}"]["report"]["stream"]["name"] == "stream.csv"
        assert (out / f"{name}.png").exists()
    assert results["train-nanotabpfn"]["rows"][0]["step"] == 1
    assert results["pool"]["rows"][0]["rows_per_second"] > 0
    assert tables.count("toy size") == len(results) == len(SHIPPED) + 6
