"""Times the serving paths on streams from the prior, and prints one table for each part.

OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/paths.py [PART ...] [--device cuda]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import priors
import tfmcache
from tfmcache.cli import Parser, run_command
from tfmcache.evaluation.bench.learners import Cached
from tfmcache.evaluation.bench.measure import time_per_row
from tfmcache.evaluation.bench.peak_memory import graph_pools_mb, size_mb, working_mb
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners.cached import Classifier
from tfmcache.evaluation.prequential import prequential, task_of
from tfmcache.models.checkpoint import load_checkpoint, shipped_folder
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import pick_device
from tfmcache.tracking import describe_hardware

Table = Iterator[dict[str, Any]]
SHIPPED = sorted(path.stem for path in shipped_folder().glob("*.safetensors"))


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


def pool(device: str, budget: int = 2048, most_streams: int = 1024) -> Table:
    """Rows a second over full caches of 2,048 rows, one row for each stream per step, a refresh included."""
    filled = budget + -(budget + 2) % REFRESH_PERIOD  # so that two untimed steps end with a refresh
    x, y = draw(filled + 2 + REFRESH_PERIOD)
    rows, labels = [dict(enumerate(row)) for row in x.tolist()], y.tolist()
    streams = tfmcache.StreamPool(budget=budget, device=device)
    streams.open("full")
    streams.learn(["full"] * filled, rows[:filled], labels[:filled])
    snapshot = streams.snapshot("full")
    weights, state = size_mb(load_checkpoint().model.state_dict().values()), len(snapshot) / 2**20

    def serve(streams: tfmcache.StreamPool, names: range, turns: range, timings: list[float]) -> None:
        for turn in turns:
            batch = [rows[turn]] * len(names)
            timings.append(seconds(streams.predict, names, batch))
            timings.append(seconds(streams.learn, names, batch, [labels[turn]] * len(names)))

    cases = [(1, 1), (8, 8), (64, 64), (64, 256)] + [(1024, 1024)] * (device != "cpu")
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


PARTS: dict[str, Callable[[str], Table]] = {
    part.__name__: part for part in (million, floor, startup, pool, replay, sizes)
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser(prog="benchmarks/paths.py", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    print(describe_hardware(pick_device(options.device)))
    for name in options.parts or PARTS:
        table = pd.DataFrame(PARTS[name](options.device))
        print(f"\n{name}: {PARTS[name].__doc__}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
