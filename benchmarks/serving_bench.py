"""Times the serving paths on streams from the prior, and prints one table for each part.

OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/serving_bench.py [PART ...] [--device cuda]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import priors
from tfmcache import StreamClassifier, StreamPool
from tfmcache.hardware import describe_hardware
from tfmcache.models import FAMILIES, build_model
from tfmcache.models.checkpoint import save_checkpoint
from tfmcache.models.config import ModelConfig
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.serving.pool import read_snapshot
from tfmcache.serving.replay import Replay
from tfmcache.serving.setup import Setup, pick_device

Table = Iterator[dict[str, Any]]
FULL = 2048  # rows that fill the default cache


def draw(rows: int, columns: int = 10, classes: int = 2, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    x, y, *_ = priors.sample(1, rows, columns, classes, seed=seed)
    y[0, :classes] = torch.arange(classes)  # every class is present, whatever the prior drew
    return x[0].double().numpy(), y[0].numpy()


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Every path returns host arrays, so a GPU has finished by then."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def row_times(model: StreamClassifier, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    def serve(row: dict[int, float], label: int) -> None:
        model.predict_proba_one(row)
        model.learn_one(row, label)

    rows = (dict(enumerate(row)) for row in x.tolist())
    return 1e3 * np.array([seconds(serve, row, label) for row, label in zip(rows, y.tolist(), strict=True)])


def sizes(device: str) -> Table:
    """Milliseconds per row with a full cache, through StreamClassifier and the replay."""
    shapes = [(1, 2), (10, 2), (100, 2), (1000, 2), (10, 10), (10, 100)]
    with tempfile.TemporaryDirectory() as folder:
        cases: list[tuple[str, Path | None, int, int]] = [("nanotabstream", None, *shape) for shape in shapes]
        for family in list(FAMILIES)[1:]:  # speed does not depend on the weights
            config = ModelConfig(family, window=256)  # type: ignore[arg-type]
            save_checkpoint(build_model(config), path := Path(folder, family), {})
            cases += [(family, path, 10, 2), (family, path, 100, 2)]
        for family, checkpoint, columns, classes in cases:
            replay = Replay(checkpoint, device=device)
            full = replay.setup.capacity
            x, y = draw(full + 4 * REFRESH_PERIOD, columns, classes)
            replay.feed(x[:full], y[:full])
            replay_ms = 1e3 * seconds(replay.feed, x[full:], y[full:]) / (len(y) - full)
            times = row_times(StreamClassifier(checkpoint, device=device), x, y)[full:]
            state_mb = sum(tensor.nbytes for tensor in replay.state.values()) / 1e6
            result = {"median": np.median(times), "mean": times.mean(), "p99": np.percentile(times, 99)}
            case = {"family": family, "window": full, "columns": columns, "classes": classes}
            yield case | result | {"max": times.max(), "replay": replay_ms, "state_mb": state_mb}


def pool(device: str) -> Table:
    """Rows a second over full caches, one row for each stream per step, refreshes included."""
    x, y = draw(FULL + 3 * REFRESH_PERIOD)
    rows, labels = [dict(enumerate(row)) for row in x.tolist()], y.tolist()
    streams = StreamPool(device=device)
    streams.open("full")
    streams.learn(["full"] * FULL, rows[:FULL], labels[:FULL])
    full = read_snapshot(streams.snapshot("full"))

    def serve(streams: StreamPool, names: list[int], turns: range) -> None:
        for turn in turns:
            batch = [rows[turn]] * len(names)
            streams.predict(names, batch)
            streams.learn(names, batch, [labels[turn]] * len(names))

    for count, stride in [(1, 1), (8, 1), (64, 1), (64, 4)] + [(1024, 1)] * (device != "cpu"):
        streams = StreamPool(device=device)
        for name in range(count * stride):
            streams.open(name, full)
        names = list(range(0, count * stride, stride))
        serve(streams, names, range(FULL, FULL + REFRESH_PERIOD))
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats()
        timed = range(FULL + REFRESH_PERIOD, len(y))
        rate = count * len(timed) / seconds(serve, streams, names, timed)
        peak = {} if device == "cpu" else {"peak_mb": torch.cuda.max_memory_allocated() / 1e6}
        yield {"stepped": count, "open": count * stride, "rows_per_second": rate} | peak


def floor(device: str) -> Table:
    """The bytes that one row must read, and how long this device takes just to read that many."""
    setup = Setup.load(None, None, device)
    for columns in (10, 128):
        replay = Replay(device=device)
        replay.feed(*draw(2, columns))
        read_by_refresh_only = ("raw", "history")
        state = sum(t.nbytes for name, t in replay.state.items() if name not in read_by_refresh_only)
        weights = sum(
            p.nbytes for name, p in setup.model.named_parameters() if not name.startswith("summary")
        )
        data = torch.ones((state + weights) // 4, device=setup.device)
        best = min(seconds(lambda data=data: data.sum().item()) for _ in range(200))
        result = {"gb_per_second": data.nbytes / best / 1e9, "floor_ms": best * 1e3}
        yield {"columns": columns, "state_mb": state / 1e6, "weights_mb": weights / 1e6} | result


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
    replay = Replay(device=device)
    for part in range(100):
        x, y = draw(10_000 + 256, seed=part)
        replay_ms = 1e3 * seconds(replay.feed, x[:10_000], y[:10_000]) / 10_000
        if part + 1 not in (1, 10, 100):
            continue
        served = replay.live()
        times, worst = [], 0.0
        for row, label, expected in zip(
            x[10_000:], y[10_000:], replay.feed(x[10_000:], y[10_000:]), strict=True
        ):
            started = time.perf_counter()
            answer = served.predict(row)
            served.learn(row, label)
            times.append(1e3 * (time.perf_counter() - started))
            worst = max(worst, np.abs(answer - expected).max())
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        result = {"replay_ms": replay_ms, "median_ms": np.median(times), "peak_rss_mb": peak_mb}
        yield {"rows": replay.rows} | result | {"largest_difference": f"{worst:.0e}"}


PARTS = {part.__name__: part for part in (million, floor, startup, pool, sizes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    print(describe_hardware(pick_device(arguments.device)))
    for name in arguments.parts or PARTS:
        table = pd.DataFrame(PARTS[name](arguments.device))
        print(f"\n{name}: {PARTS[name].__doc__}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    main()
