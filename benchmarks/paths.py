"""Times the serving paths on streams from the prior, and prints one table for each part.

OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/paths.py [PART ...] [--device cuda] [--data FOLDER]
"""

import io
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import priors
import tfmcache
from tfmcache.cli import Parser, run_command
from tfmcache.evaluation import evaluate
from tfmcache.evaluation.bench.learners import Cached, graph_pools_mb, size_mb, working_mb
from tfmcache.evaluation.bench.measure import time_per_row
from tfmcache.evaluation.datasets import Stream, load_stream
from tfmcache.evaluation.learners.cached import Classifier
from tfmcache.evaluation.learners.registry import find_learner
from tfmcache.evaluation.prequential import prequential, task_of
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import pick_device
from tfmcache.tracking import describe_hardware

Table = Iterator[dict[str, Any]]
SHIPPED = [
    "default",
    "window-only",
    "nanotabpfn",
    "nanotabpfn-causal",
    "nanotabicl",
]  # the classifiers in use
WARM_ROWS = 2048  # fill the window, and let Java compile the forest
# Those that are also timed row by row, then those that only `tfmcache evaluate` reads.
FOREST_STREAMS = (
    ["electricity", "noaa", "rbf_m", "tree_r"],
    ["agr_a", "sea_g", "covtype_part", "gas_shuffled"],
)
GENERATED_STREAMS = ["val_returning", "val_rare", "val_census"], list[str]()
NUMERIC_STREAMS = ["bike", "california_housing", "elevators", "fried", "kings_county", "metrotraffic"]


def draw(rows: int, columns: int = 10, classes: int = 2, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x, y, *_ = priors.sample(1, rows, columns, classes, seed=seed)
    y[0, :classes] = torch.arange(classes)  # every class is present, whatever the prior drew
    return x[0].double().numpy(), y[0].numpy()


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Every path returns host arrays, so a GPU has finished by then."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def ring_rows(replayed: Replay) -> int:
    return replayed.setup.model.ring_rows(replayed.setup.budget)


def sizes(device: str) -> Table:
    """Milliseconds per row with a full cache, through StreamClassifier and the replay."""
    shapes = [(1, 2), (10, 2), (100, 2), (1000, 2), (10, 10), (10, 100)]
    cases = [("default", *shape) for shape in shapes]
    cases += [(name, columns, 2) for name in SHIPPED if name != "default" for columns in (10, 100)]
    for name, columns, classes in cases:
        replayed = Replay(name, device=device)
        full = ring_rows(replayed)
        x, y = draw(full + 4 * REFRESH_PERIOD, columns, classes)
        replayed.feed(x[:full], y[:full])
        replay_ms = 1e3 * seconds(replayed.feed, x[full:], y[full:]) / (len(y) - full)
        stream = Stream(name, x, y)
        ms = 1e3 * prequential(Classifier(task_of(stream), name, device=device), stream)["seconds"][full:]
        case = {"checkpoint": name, "budget": replayed.setup.budget, "columns": columns, "classes": classes}
        times = {"median": np.median(ms), "mean": ms.mean(), "max": ms.max(), "replay": replay_ms}
        yield case | times | {"state_mb": size_mb(replayed.state.values())}


def replay(device: str, rows: int = 4096) -> Table:
    """Rows a second over a logged stream, once the cache is full."""
    for name in SHIPPED:
        replayed = Replay(name, device=device)
        full = ring_rows(replayed)
        x, y = draw(full + rows)
        replayed.feed(x[:full], y[:full])
        rate = rows / seconds(replayed.feed, x[full:], y[full:])
        yield {"checkpoint": name, "budget": replayed.setup.budget, "rows_per_second": round(rate)}


def pool(
    device: str, budget: int | None = 2048, most_streams: int = 1024, cases: Sequence[tuple[int, int]] = ()
) -> Table:
    """Rows a second over full caches of 2,048 rows, one row for each stream per step, a refresh included."""
    filled = budget or WARM_ROWS
    filled += -(filled + 2) % REFRESH_PERIOD  # so that two untimed steps end with a refresh
    x, y = draw(filled + 2 + REFRESH_PERIOD)
    rows, labels = as_rows(x), y.tolist()
    streams = tfmcache.StreamPool(budget=budget, device=device)
    streams.open("full")
    streams.learn_many("full", rows[:filled], labels[:filled])
    snapshot = streams.snapshot("full")
    weights, state = size_mb(load_checkpoint().model.state_dict().values()), len(snapshot) / 2**20

    def serve(streams: tfmcache.StreamPool, names: range, turns: range, timings: list[float]) -> None:
        for turn in turns:
            batch = [rows[turn]] * len(names)
            timings.append(seconds(streams.predict, names, batch))
            timings.append(seconds(streams.learn, names, batch, [labels[turn]] * len(names)))

    cases = cases or [(1, 1), (8, 8), (64, 64), (64, 256)] + [(1024, 1024)] * (device != "cpu")
    for stepped, opened in (case for case in cases if case[1] <= most_streams):
        streams, names = (
            tfmcache.StreamPool(budget=budget, device=device),
            range(0, opened, opened // stepped),
        )
        for name in range(opened):
            streams.open(name, snapshot)
        serve(streams, names, range(filled, filled + 2), [])
        timings: list[float] = []
        timed, peak = partial(serve, streams, names, range(filled + 2, len(y)), timings), {}
        if device == "cpu":
            timed()
        else:
            working = working_mb(timed, torch.device(device)) + graph_pools_mb()
            peak["peak_mb"] = round(weights + opened * state + working)
        rate = stepped * REFRESH_PERIOD / sum(timings)
        yield {"stepped": stepped, "open": opened, "rows_per_second": round(rate)} | peak


def floor(device: str) -> Table:
    """The state and the weights, which bound what a row reads, and the time just to read that many bytes."""
    weights = size_mb(load_checkpoint().model.state_dict().values())
    for columns in (10, 128):
        replayed = Replay(device=device)
        replayed.feed(*draw(ring_rows(replayed), columns))
        state = size_mb(replayed.state.values())
        data = torch.ones(int((state + weights) * 2**20) // 4, device=device)
        best = min(timeit.repeat(lambda data=data: data.sum().item(), number=1, repeat=200))  # type: ignore[misc]
        result = {"gb_per_second": data.nbytes / best / 1e9, "floor_ms": best * 1e3}
        yield {"columns": columns, "state_mb": state, "weights_mb": weights} | result


def startup(device: str) -> Table:
    """Seconds from process start, first with an empty graph cache and then with a filled one."""
    script = f"""
import time
from tfmcache import StreamClassifier
model = StreamClassifier(device={device!r})
for row in range(40):
    x = {{column: row * column % 7 for column in range(10)}}
    model.learn_one(x, row % 2)
    model.predict_one(x)
    if row in (0, 39):
        print(time.time())
"""
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            started = time.time()
            output = subprocess.check_output(
                [sys.executable, "-c", script], env=os.environ | {"TFMCACHE_CACHE": folder}
            )
            first, fast = (float(moment) - started for moment in output.split())
            yield {"graph_cache": cache, "first_prediction": first, "on_the_fast_path": fast}


def million(device: str) -> Table:
    """One stream replayed for a million rows; at each mark, the next rows are also served one at a time."""
    replayed = Replay(device=device)
    for part in range(100):
        x, y = draw(10_000 + 256, seed=part)
        replay_ms = 1e3 * seconds(replayed.feed, x[:10_000], y[:10_000]) / 10_000
        if part + 1 in (1, 10, 100):
            x, y = x[10_000:], y[10_000:]
            trace = prequential(Cached(replayed, fast=True), Stream("prior", x, y))
            worst = np.abs(trace["probabilities"] - replayed.feed(x, y)).max()
            result = {"replay_ms": replay_ms, "median_ms": time_per_row(trace)["ms_per_row"]}
            result["process_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            yield {"rows": replayed.rows} | result | {"largest_difference": f"{worst:.0e}"}


def as_rows(x: np.ndarray) -> list[dict[int, float]]:
    return [dict(enumerate(row)) for row in x.tolist()]


def row_times(device: str, columns: int, rows: int = 4 * REFRESH_PERIOD) -> np.ndarray:
    """Seconds to predict and learn each row, with a full window."""
    model, (x, y) = tfmcache.StreamClassifier(device=device), draw(WARM_ROWS + rows, columns, seed=1)
    model.learn_many(pd.DataFrame(x[: WARM_ROWS - 1]), y[: WARM_ROWS - 1])
    pairs = zip(as_rows(x[WARM_ROWS - 1 :]), y[WARM_ROWS - 1 :].tolist(), strict=True)
    return np.array([seconds(model.predict_one, row) + seconds(model.learn_one, row, y) for row, y in pairs])[
        1:
    ]


def against_forest(device: str, name: str, data: str | None, by_row: bool) -> tuple[float, ...]:
    """Seconds per row of ARF, of `tfmcache evaluate` from its first row on, and of StreamClassifier."""
    stream = load_stream(name, data, limit=3 * WARM_ROWS)
    task = task_of(stream)
    learners = [find_learner("arf").build(task), *[Classifier(task, device=device)] * by_row]
    forest, *ours = (prequential(learner, stream)["seconds"][WARM_ROWS:].mean() for learner in learners)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        pd.DataFrame(stream.x).add_prefix("x").assign(y=stream.y).to_csv(
            path := f"{folder}/s.csv", index=False
        )
        return forest, seconds(evaluate.main, [path, "--device", device]) / len(stream.y), *ours


def against_loop(device: str, rows: int) -> Iterator[tuple[str, float, float]]:
    """Seconds per row of a loop and of one call, on a stream whose window is full."""
    from tfmcache.adapters.sklearn import SklearnClassifier  # the GPU's parts need no River

    x, y = draw(WARM_ROWS + rows, seed=2)
    start = SklearnClassifier(device=device).fit(x[: WARM_ROWS - 1], y[: WARM_ROWS - 1])
    start.partial_fit(x[WARM_ROWS - 1 : WARM_ROWS], y[WARM_ROWS - 1 : WARM_ROWS])  # traces the step
    x, y = x[WARM_ROWS:], y[WARM_ROWS:].tolist()
    frame, dicts = pd.DataFrame(x), as_rows(x)
    adapter, loop, many = map(deepcopy, (start, start.model_, start.model_))
    learning = sum(seconds(loop.learn_one, *pair) for pair in zip(dicts, y, strict=True))
    predicting = sum(seconds(loop.predict_proba_one, row) for row in dicts)
    yield "learn_many", learning / rows, seconds(many.learn_many, frame, y) / rows
    yield "predict_proba_many", predicting / rows, seconds(many.predict_proba_many, frame) / rows
    yield "scikit-learn partial_fit", learning / rows, seconds(adapter.partial_fit, x, y) / rows
    yield "scikit-learn predict_proba", predicting / rows, seconds(adapter.predict_proba, x) / rows


def ratios(device: str, data: str | None = None) -> Table:
    """Milliseconds per row of two paths in one run, refreshes and the long memory's updates included."""

    def line(path: str, first: float, second: float) -> dict[str, Any]:
        return {"first / second": path, "first": 1e3 * first, "second": 1e3 * second, "ratio": first / second}

    by_row, wider = FOREST_STREAMS if data else GENERATED_STREAMS
    times = {name: against_forest(device, name, data, name in by_row) for name in (*by_row, *wider)}
    for name in by_row:
        yield line(f"ARF / predict_one + learn_one, {name}", *times[name][::2])
    yield line("ARF / predict_one + learn_one, mean", *np.mean([times[name][::2] for name in by_row], 0))
    for name, (forest, command, *_) in times.items():
        yield line(f"ARF / tfmcache evaluate, {name}", forest, command)
    for rows in (128, 8192):
        for name, *both in against_loop(device, rows):
            yield line(f"loop / {name}, {rows} rows", *both)
    alone, together = (1 / case["rows_per_second"] for case in pool(device, None, cases=[(1, 1), (64, 64)]))
    yield line("one stream / a pool of 64", alone, together)
    narrow = row_times(device, 10, 16 * REFRESH_PERIOD)
    yield line(
        "1,000 columns / 10 columns", row_times(device, 1000, 2 * REFRESH_PERIOD).mean(), narrow.mean()
    )
    yield line("slowest row / median row", narrow.max(), np.median(narrow))


def regression(device: str, data: str | None = None) -> Table:
    """Milliseconds per row of CapyMOA's default regression forest and of StreamRegressor, in turns."""
    from capymoa.regressor import AdaptiveRandomForestRegressor
    from capymoa.stream import NumpyStream

    for name in NUMERIC_STREAMS if data else ["generated"]:
        if data:
            table = pd.read_csv(f"{data}/regression/{name}.csv.gz", nrows=4 * WARM_ROWS).to_numpy(float)
        else:
            table = np.random.default_rng(0).normal(size=(4 * WARM_ROWS, 11))
            table[:, -1] += 5 * np.sin(table[:, 0] * table[:, 1]) + 3 * table[:, 2]
        x, y = table[:, :-1], table[:, -1]
        stream = NumpyStream(x, y, target_type="numeric")
        forest, ours = (
            AdaptiveRandomForestRegressor(stream.get_schema()),
            tfmcache.StreamRegressor(device=device),
        )
        instances, rows, totals = list(stream), list(zip(as_rows(x), y.tolist(), strict=True)), []
        for start in range(0, len(y), turn := 4 * REFRESH_PERIOD):
            part = slice(start, start + turn)
            theirs = sum(seconds(forest.predict, row) + seconds(forest.train, row) for row in instances[part])
            own = sum(seconds(ours.predict_one, row[0]) + seconds(ours.learn_one, *row) for row in rows[part])
            totals.append((theirs, own))
        theirs, own = 1e3 * np.mean(totals[WARM_ROWS // turn + 1 :], 0) / turn
        yield {"stream": name, "columns": x.shape[1], "forest": theirs, "ours": own, "ratio": theirs / own}


def sparse(device: str, rows: int = WARM_ROWS + 1024) -> Table:
    """Milliseconds per bag of words, as the vocabulary and the bags grow."""
    for words, vocabulary in [(20, 1000), (20, 1_000_000), (200, 1_000_000)]:
        random, model, times, seen = (
            np.random.default_rng(0),
            tfmcache.StreamClassifier(device=device),
            [],
            set[str](),
        )
        for y in random.integers(2, size=rows).tolist():
            ranks = (vocabulary ** random.random(words)).astype(int)  # Zipf's law
            bag = dict(Counter(f"w{rank + y}" for rank in ranks))
            times.append(seconds(model.predict_one, bag) + seconds(model.learn_one, bag, y))
            seen.update(bag)
        yield {"words": words, "keys_seen": len(seen), "mean": 1e3 * np.mean(times[WARM_ROWS + 1 :])}


PARTS: dict[str, Callable[..., Table]] = {
    part.__name__: part for part in (million, floor, startup, pool, replay, sizes, ratios, regression, sparse)
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser(prog="benchmarks/paths.py", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", metavar="FOLDER", help="the studies' streams (default: generated ones)")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    print(describe_hardware(pick_device(options.device)))
    for name in options.parts or PARTS:
        part = partial(PARTS[name], data=options.data) if name in ("ratios", "regression") else PARTS[name]
        table = pd.DataFrame(part(options.device))
        print(f"\n{name}: {PARTS[name].__doc__}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
