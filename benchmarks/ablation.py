"""python benchmarks/ablation.py [key=value ...]: what each stage of nanoTabStream gains, and what it costs.

Runs the study in configs/ablations/nanotabstream.yaml, then times its models row by row.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd

import priors
from tfmcache.cli import run_command
from tfmcache.evaluation import tables
from tfmcache.evaluation.runner import Training
from tfmcache.evaluation.studies import load_study, run_study
from tfmcache.limits import MAX_COLUMNS
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.serving import step
from tfmcache.serving.stream import CachedStream

STUDY = Path(__file__).parents[1] / "configs" / "ablations" / "nanotabstream.yaml"
COLUMNS, CLASSES, ROUNDS = 10, 2, 31
ERRATIC_STREAM = "val_lattice"  # any further training moves it by points, which would hide the other streams


def count_operations(stream: Any) -> int:
    """In the graph that predicts a row, once ONNX Runtime has optimised it."""
    session = stream.cache.bank.runtime.sessions[step.predict, 1][0]
    with tempfile.TemporaryDirectory() as folder:
        options = session.get_session_options()
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        onnxruntime.InferenceSession(session._model_bytes, options)
        return len(onnx.load(options.optimized_model_filepath).graph.node)


def savings(checkpoints: dict[str, Path]) -> pd.DataFrame:
    """What each model saves against the first, whose own line holds its costs."""
    streams = {name: CachedStream(path, device="cpu") for name, path in checkpoints.items()}
    filled = max(stream.setup.budget for stream in streams.values())
    drawn = priors.sample(1, filled + ROUNDS * REFRESH_PERIOD, COLUMNS, CLASSES, seed=0)
    x, y = drawn.x[0].double().numpy(), drawn.y[0].numpy()

    def microseconds(stream: CachedStream, start: int, rows: int) -> float:
        began = time.process_time()
        for row in range(start, start + rows):
            stream.predict(x[row], 0)
            stream.learn(x[row], y[row])
        return (time.process_time() - began) / rows * 1e6

    for stream in streams.values():
        microseconds(stream, 0, filled)
    # The models take turns of one refresh each, so that a change in the machine's load meets them all.
    starts = range(filled, len(y), REFRESH_PERIOD)
    times = np.array([[microseconds(s, start, REFRESH_PERIOD) for s in streams.values()] for start in starts])
    table = pd.DataFrame(index=list(streams))
    table["µs saved"] = np.median(times, 0)[0] - np.median(times[:, :1] - times, 0)
    table["operations saved"] = [count_operations(stream) for stream in streams.values()]
    table["MB saved"] = [stream.setup.state_bytes(MAX_COLUMNS, CLASSES) / 1e6 for stream in streams.values()]
    table.iloc[1:] = table.iloc[0] - table.iloc[1:]
    return table.round().astype(int)


def main(arguments: Sequence[str]) -> None:
    study = load_study(STUDY, arguments)
    results = run_study(study, "ablation")
    scores, steady = (
        tables.paired(rows, ["accuracy", "log_loss"], against="full")
        for rows in (results, results[results.stream != ERRATIC_STREAM])
    )
    shared, out = [f"seed={study.seed[0]}", *study.train], Path(study.out)
    costs = savings({name: Training([*shared, *own], out).checkpoint() for name, own in study.models.items()})
    text = tables.markdown(scores.join(steady, rsuffix=f" without {ERRATIC_STREAM}").join(costs))
    (out / "ablation" / "ablation.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
