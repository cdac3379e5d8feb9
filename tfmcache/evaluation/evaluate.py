"""`tfmcache evaluate`: one test-then-train pass over a file, in constant memory."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tfmcache.errors import InputError
from tfmcache.evaluation.metrics import Scorecard
from tfmcache.evaluation.outputs import PLOT_FORMATS, PredictionWriter, check_outputs, plot_curve, replacing
from tfmcache.streams.files import Chunk, StreamFile
from tfmcache.streams.table import ReadOptions

Feed = Callable[[np.ndarray, np.ndarray], np.ndarray]  # rows and labels to test-then-train probabilities


def evaluate(
    path: str | Path,
    options: ReadOptions | None = None,
    *,
    checkpoint: str | Path | None = None,
    budget: int | None = None,
    delay: int = 0,
    device: str | None = None,
    predictions: str | Path | None = None,
    plot: str | Path | None = None,
) -> dict[str, Any]:
    """The scores as plain values. Progress, and notes on how the file was read, go to standard error."""
    if plot and Path(plot).suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"the plot's name must end in one of {', '.join(PLOT_FORMATS)}")
    check_outputs([p for p in (predictions, plot) if p], [p for p in (path, checkpoint) if p])
    scorecard, notes = Scorecard(delay=delay), []

    def note(message: str) -> None:
        notes.append(message)
        tqdm.write(f"note: {message}", file=sys.stderr)

    stream = StreamFile(path, options, note)
    with ExitStack() as stack:
        started = time.perf_counter()
        chunks = iter(stream)
        first = next(chunks)  # Most faults in a file show here, before the wait for the model.
        seconds = time.perf_counter() - started
        feed = load_replay(checkpoint, budget, delay, device)
        plot_draft = stack.enter_context(replacing(plot)) if plot else None
        writer = None
        if predictions:
            draft = stack.enter_context(replacing(predictions))
            writer = PredictionWriter(stack.enter_context(draft.open("w", encoding="utf-8", newline="")))

        started = time.perf_counter()
        unlabelled = _replay(chain([first], chunks), stream, feed, scorecard, writer)
        seconds += time.perf_counter() - started
        if plot_draft:
            plot_curve(scorecard.curve(), Path(path).name, plot_draft)

    scores = scorecard.summary()
    if not scores["scored"]:
        note(f"nothing was scored: no labelled row follows the warm-up of {scorecard.first_scored} rows")
    ms_per_row = 1000 * seconds / scores["rows"]
    return scores | {
        "ms_per_row": ms_per_row,
        "unlabelled": unlabelled,
        "classes": stream.labels,
        "notes": notes,
    }


def load_replay(checkpoint: str | Path | None, budget: int | None, delay: int, device: str | None) -> Feed:
    from tfmcache.serving.replay import Replay  # Imports torch.

    return Replay(checkpoint=checkpoint, budget=budget, delay=delay, device=device).feed


def _replay(
    chunks: Iterable[Chunk],
    stream: StreamFile,
    feed: Feed,
    scorecard: Scorecard,
    writer: PredictionWriter | None,
) -> int:
    """Returns the number of rows without a label."""
    unlabelled = 0
    with tqdm(unit="row", unit_scale=True, leave=False, disable=None) as progress:
        for x, y in chunks:
            probabilities = feed(x, y)
            scorecard.update(y, probabilities)
            if writer:
                writer.write(y, probabilities, stream.labels)
            unlabelled += int((y < 0).sum())
            if stream.fraction_read:  # Counting the rows first would read the file twice.
                progress.total = round(stream.rows_read / stream.fraction_read)
            progress.update(len(y))
    return unlabelled


def format_scores(scores: dict[str, Any]) -> str:
    names = {
        "accuracy": "accuracy",
        "no_change": "  No-Change",
        "majority": "  Majority",
        "balanced_accuracy": "balanced accuracy",
        "kappa": "kappa",
        "kappa_t": "temporal kappa",
        "log_loss": "log loss",
        "calibration_error": "calibration error",
        "ms_per_row": "ms per row",
    }
    counts = "{rows:,} rows read, {scored:,} scored, {unlabelled:,} without a label".format(**scores)
    lines = [f"{counts}; {len(scores['classes'])} classes"]
    for key, name in names.items():
        lines.append(f"{name:<18}" + ("undefined" if scores[key] is None else f"{scores[key]:9.4f}"))
    return "\n".join(lines)
