"""`tfmcache evaluate`: one test-then-train pass over a file, in constant memory."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tfmcache.atomic import replacing
from tfmcache.errors import InputError
from tfmcache.evaluation.metrics import Scorecard, widened
from tfmcache.evaluation.outputs import (
    PLOT_FORMATS,
    check_outputs,
    plot_curve,
    writing_predictions,
    writing_probabilities,
)
from tfmcache.streams.files import StreamFile
from tfmcache.streams.table import ReadOptions

Feed = Callable[..., np.ndarray]  # rows, labels and tokens to test-then-train probabilities


def evaluate(
    path: str | Path,
    options: ReadOptions | None = None,
    *,
    checkpoint: str | Path | None = None,
    budget: int | None = None,
    delay: int = 0,
    device: str | None = None,
    predictions: str | Path | None = None,
    probabilities: str | Path | None = None,
    plot: str | Path | None = None,
) -> dict[str, Any]:
    """The scores as plain values. Progress, and notes on how the file was read, go to standard error."""
    if plot and Path(plot).suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"the plot's name must end in one of {', '.join(PLOT_FORMATS)}")
    check_outputs([predictions, probabilities, plot], [path, checkpoint])
    scorecard, notes, unlabelled = Scorecard(delay=delay), [], 0

    def note(message: str) -> None:
        notes.append(message)
        tqdm.write(f"note: {message}", file=sys.stderr)

    stream = StreamFile(path, options, note)
    started = time.perf_counter()
    chunks = stream.with_tokens()
    first = list(islice(chunks, 2))  # Most faults in a file show here, before the wait for the model.
    if len(first) == 1:
        _check_classes(stream)
    seconds = time.perf_counter() - started
    feed = load_replay(checkpoint, budget, delay, device)
    with ExitStack() as stack:
        partial_plot = stack.enter_context(replacing(Path(plot))) if plot else None
        outputs = [(writing_predictions, predictions), (writing_probabilities, probabilities)]
        writers = [stack.enter_context(writing(output)) for writing, output in outputs if output]
        started = time.perf_counter()
        with tqdm(unit="row", unit_scale=True, leave=False, disable=None) as progress:
            for x, y, tokens in chain(first, chunks):
                answer = widened(feed(x, y, tokens), len(stream.labels))[:, : len(stream.labels)]
                scorecard.update(y, answer)
                for write in writers:
                    write(y, answer, stream.labels)
                unlabelled += int((y < 0).sum())
                if stream.fraction_read:  # Counting the rows first would read the file twice.
                    progress.total = round(stream.rows_read / stream.fraction_read)
                progress.update(len(y))
        seconds += time.perf_counter() - started
        _check_classes(stream)
        if partial_plot:
            plot_curve(scorecard.curve(), f"{Path(path).name}: {stream.target}", partial_plot)

    scores, positive = {"target": stream.target} | scorecard.summary(), scorecard.positive_class()
    if not scores["scored"]:
        note(f"nothing was scored: no labelled row follows the warm-up of {scorecard.first_scored} rows")
    return scores | {
        "ms_per_row": 1000 * seconds / scorecard.rows,
        "unlabelled": unlabelled,
        "classes": stream.labels,
        "positive_class": None if positive is None else stream.labels[positive],
        "per_class": dict(zip(stream.labels, scorecard.by_class(), strict=True)),
        "notes": notes,
    }


def load_replay(checkpoint: str | Path | None, budget: int | None, delay: int, device: str | None) -> Feed:
    from tfmcache.serving.replay import Replay  # Imports torch.

    return Replay(checkpoint=checkpoint, budget=budget, delay=delay, device=device).feed


def _check_classes(stream: StreamFile) -> None:
    if len(stream.labels) < 2:
        held = f"only one class, {stream.labels[0][:40]!r}" if stream.labels else "no labels"
        raise InputError(f"the target {stream.target!r} has {held}; name the label column with --target")
