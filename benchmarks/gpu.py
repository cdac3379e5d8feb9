"""All that needs a GPU, most valuable first, in parts of under nine minutes: `make gpu`.

A part that has finished with the same options and checkpoints is not run again. OUT/tables.md and the
figures beside it are for docs/speed.md.
"""

import argparse
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import paths

from tfmcache.atomic import write_atomically
from tfmcache.cli import Parser, run_command
from tfmcache.errors import InputError
from tfmcache.evaluation.bench import command as bench_command
from tfmcache.evaluation.bench.report import heading, summary
from tfmcache.evaluation.tables import markdown
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import pick_device
from tfmcache.tracking import describe_hardware

ROOT = Path(__file__).parents[1]
RECIPES = ["nanotabpfn", "nanotabicl"]  # at the paper's sizes
TESTS = [
    "tests/serving/test_exactness.py",
    "tests/serving/test_regression_exactness.py",
    "tests/test_serve_bench.py",
]
SLICE_SECONDS = 8 * 60
TOLERANCE = 1e-3

Options = argparse.Namespace
Result = dict[str, Any]  # "text" is its Markdown


def as_result(rows: paths.Table) -> Result:
    records = list(rows)
    table = pd.DataFrame(records)
    text = markdown(table.set_index(first := table.columns[0]))
    return {"text": text.replace("|  |", f"| {first} |", 1), "rows": records}


def exactness(options: Options) -> Result:
    """The largest difference of an answer from the CPU's replay, over a full ring and a refresh."""

    def compare(name: str) -> dict[str, Any]:
        model = load_checkpoint(name).model
        budget = 8 if options.toy else None if model.recalls else 128
        reference, replayed = (Replay(name, budget, device=d) for d in ("cpu", options.device))
        x, y = paths.draw(16 if options.toy else 320, classes=0 if model.regresses else 3)
        expected, start = reference.feed(x, y), len(y) * 3 // 4
        gaps = {"replay": (replayed.feed(x[:start], y[:start]) - expected[:start])[1:]}
        for path, fast in (("cached_eager", False), ("cached", True)):
            live, answers = replayed.live(fast), []
            for row, label in zip(x[start:], y[start:].tolist(), strict=True):
                answers.append(live.predict(row, 0))
                live.learn(row, label)
            gaps[path] = answers - expected[start:]
        unit = np.ptp(y) if model.regresses else 1
        return {"checkpoint": name} | {path: f"{np.abs(gap).max() / unit:.1e}" for path, gap in gaps.items()}

    result = as_result(map(compare, [*paths.SHIPPED, "regressor"]))
    assert (pd.DataFrame(result["rows"]).iloc[:, 1:].astype(float) < TOLERANCE).all(axis=None), result["text"]
    return result


def tests(options: Options) -> Result:
    """The exactness tests, which take the GPU as their default device, and those that need one."""
    command = [sys.executable, "-m", "pytest", "-q", "-k", "exactness or cuda", *TESTS]
    command += ["--collect-only"] if options.toy else ["--numprocesses", "8"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return {"text": run.stdout.splitlines()[-1] + "\n"}


def bench(name: str, options: Options) -> Result:
    """Cached against re-encoded."""
    given = {key: getattr(options, key) for key in ("budgets", "rows", "device", "stream")}
    given |= {"checkpoint": name, "laps": 0} | ({"budgets": "8,16", "rows": 4} if options.toy else {})
    arguments = [f"--{key}={value}" for key, value in given.items() if value is not None]
    chosen = bench_command.parse_arguments([*arguments, f"--plot={options.out / name}.png"])
    report = bench_command.measure(chosen, bench_command.prepare(chosen))
    return {"text": f"{heading(report)}\n\n{markdown(summary(report))}\n![]({name}.png)\n", "report": report}


def pool(options: Options) -> Result:
    """Many streams of the default checkpoint at a budget of 2,048, stepped together."""
    return as_result(paths.pool(options.device, 16, 1) if options.toy else paths.pool(options.device))


def replay(options: Options) -> Result:
    """One logged stream."""
    return as_result(paths.replay(options.device, 16 if options.toy else 4096))


def recipe(name: str, options: Options) -> Result | None:
    """A model of the paper's size, trained for its number of steps."""
    out = options.out.resolve() / f"{'toy' if options.toy else 'trained'}-{name}"
    keys = [
        f"config={name}",
        f"out={out}",
        f"device={options.device.partition(':')[0]}",
        "wandb_project=null",
    ]
    if options.toy:
        keys += ["steps=1", "window=8", "rows=16", "batch=1", "prior.max_columns=2", "validation_streams=1"]
    try:
        subprocess.run([sys.executable, "train.py", *keys], cwd=ROOT, check=True, timeout=SLICE_SECONDS)
    except subprocess.TimeoutExpired:
        return None  # the next slice resumes from the last save
    return as_result(iter([load_checkpoint(out / "model.safetensors").training["metrics"]]))


PARTS: dict[str, Callable[[Options], Result | None]] = {
    "exactness": exactness,
    "tests": tests,
    **{f"bench-{name}": partial(bench, name) for name in paths.SHIPPED},
    "pool": pool,
    "replay": replay,
    **{f"train-{name}": partial(recipe, name) for name in RECIPES},
}


def parse_arguments(arguments: Sequence[str]) -> Options:
    parser = Parser(prog="benchmarks/gpu.py", description=__doc__)
    add = parser.add_argument
    add(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; `bench` and `train` name all theirs"
    )
    add("--out", type=Path, default="runs/gpu", help="(default: %(default)s)")
    add("--stream", metavar="FILE", help="for the benchmark (default: a built-in stream)")
    add("--budgets", default="128..2000", help="for the benchmark (default: %(default)s)")
    add("--rows", type=int, default=500, help="that the benchmark scores (default: %(default)s)")
    add("--device", default="cuda", help="(default: %(default)s)")
    add("--one", action="store_true", help="stop after one part or slice of training, as under a time limit")
    add("--toy", action="store_true", help="tiny sizes that show only that the parts run")
    options = parser.parse_args(arguments)
    groups = {word: [name for name in PARTS if word in (name, name.split("-")[0])] for word in options.parts}
    if unknown := [word for word, names in groups.items() if not names]:
        parser.error(f"unknown part: {', '.join(unknown)}")
    options.parts = [name for names in groups.values() for name in names] or list(PARTS)
    return options


def save(results: dict[str, Result], out: Path) -> None:
    sections = []
    for name in (name for name in PARTS if name in results):
        settings = results[name]["settings"]
        device = (
            f"{settings['gpu'] or settings['cpu']}, torch {settings['torch']}{', toy size' * settings['toy']}"
        )
        about = getattr(PARTS[name], "func", PARTS[name]).__doc__
        sections.append(f"## {name}\n\n{about} On {device}.\n\n{results[name]['text']}")
    write_atomically(out / "results.json", json.dumps(results, indent=1).encode())
    write_atomically(out / "tables.md", "\n".join(sections).encode())


def main(arguments: Sequence[str]) -> None:
    options = parse_arguments(arguments)
    settings = describe_hardware(pick_device(options.device))
    settings |= {name: getattr(options, name) for name in ("stream", "budgets", "rows", "toy")}
    settings["checkpoints"] = [load_checkpoint(name).fingerprint for name in paths.SHIPPED]
    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    failed = []
    for name in (name for name in options.parts if results.get(name, {}).get("settings") != settings):
        started = time.perf_counter()
        try:
            while not (result := PARTS[name](options)) and not options.one:
                pass
        except Exception as error:  # time on a GPU is dear, so the other parts still run
            traceback.print_exception(error, limit=0 if isinstance(error, InputError) else None)
            failed.append(name)
            continue
        if result:
            results[name] = result | {"settings": settings}
            save(results, options.out)
        print(
            f"{name}: {'done' if result else 'to resume'} after {time.perf_counter() - started:.0f} s",
            flush=True,
        )
        if options.one:
            break
    if failed:
        raise InputError(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    raise SystemExit(run_command(main))
