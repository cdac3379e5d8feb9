"""Score the model on a file, in constant memory: predict each row, then learn its label."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tfmcache.atomic import replacing
from tfmcache.cli import Parser
from tfmcache.errors import InputError
from tfmcache.evaluation import outputs
from tfmcache.evaluation.metrics import RegressionCard, Scorecard, widened, with_interval
from tfmcache.evaluation.outputs import writing_predictions, writing_probabilities
from tfmcache.streams.files import StreamFile, is_labelled
from tfmcache.streams.table import TASKS, ReadOptions
from tfmcache.streams.target import Continuous

TABS = {"tab": "\t", "\\t": "\t"}
Feed = Callable[..., np.ndarray]  # rows, labels and tokens to test-then-train answers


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
    if plot and Path(plot).suffix.lower() not in outputs.PLOT_FORMATS:
        raise InputError(f"the plot's name must end in one of {', '.join(outputs.PLOT_FORMATS)}")
    outputs.check_outputs([predictions, probabilities, plot], [path, checkpoint])
    options, notes = options or ReadOptions(), []
    cards = Scorecard(delay=delay), RegressionCard(delay=delay)
    if checkpoint and not options.task and _regresses(checkpoint):
        options = replace(options, task="regression")

    def note(message: str) -> None:
        if message not in notes:
            notes.append(message)
            tqdm.write(f"note: {message}", file=sys.stderr)

    def run(stream: StreamFile) -> dict[str, Any]:
        started, unlabelled, chunks = time.perf_counter(), 0, stream.with_tokens()
        first = list(islice(chunks, 2))  # Most faults in a file show here, before the wait for the model.
        card = cards[regresses := stream.task == "regression"]
        if len(first) == 1:
            _check_target(stream, is_labelled(first[0][1]).any())
        seconds = time.perf_counter() - started
        reading = f"the target {stream.target!r} is read for {stream.task}"
        if checkpoint and _regresses(checkpoint) != regresses:
            raise InputError(f"{reading}, which {checkpoint} does not do; see --checkpoint and --task")
        if probabilities and regresses:
            raise InputError(f"{reading}, which has no probabilities; see --predictions and --task")
        feed = load_replay(checkpoint or ("regressor" if regresses else None), budget, delay, device)
        with ExitStack() as stack:
            partial_plot = stack.enter_context(replacing(Path(plot))) if plot else None
            wanted = [(writing_predictions, predictions), (writing_probabilities, probabilities)]
            writers = [stack.enter_context(writing(output)) for writing, output in wanted if output]
            started = time.perf_counter()
            with tqdm(unit="row", unit_scale=True, leave=False, disable=None) as progress:
                for x, y, tokens in chain(first, chunks):
                    answer, classes = feed(x, y, tokens), len(stream.labels)
                    answer = with_interval(answer) if regresses else widened(answer, classes)[:, :classes]
                    card.update(y, answer)
                    for write in writers:
                        write(y, answer, stream.labels)
                    unlabelled += int((~is_labelled(y)).sum())
                    if stream.fraction_read:  # Counting the rows first would read the file twice.
                        progress.total = round(stream.rows_read / stream.fraction_read)
                    progress.update(len(y))
            seconds += time.perf_counter() - started
            _check_target(stream, unlabelled < card.rows)
            if partial_plot:
                outputs.draw(card, f"{Path(path).name}: {stream.target}", partial_plot)

        scores = {"target": stream.target, "task": stream.task, **card.summary(), "unlabelled": unlabelled}
        if not scores["scored"]:
            note(f"nothing was scored: no labelled row follows the warm-up of {card.first_scored} rows")
        if isinstance(card, Scorecard):
            positive = card.positive_class()
            scores["classes"] = stream.labels
            scores["positive_class"] = None if positive is None else stream.labels[positive]
            scores["per_class"] = dict(zip(stream.labels, card.by_class(), strict=True))
        return scores | {"ms_per_row": 1000 * seconds / card.rows, "notes": notes}

    try:
        return run(StreamFile(path, options, note))
    except Continuous:
        # What came from a pipe, or went into one, cannot be taken back.
        if any(map(outputs.is_pipe, filter(None, [path, predictions]))):
            raise
    note("the target began like classes and turned out continuous, so the file is read again")
    return run(StreamFile(path, replace(options, task="regression"), note))


def _regresses(checkpoint: str | Path) -> bool:
    from tfmcache.serving.setup import open_checkpoint  # Imports torch.

    return open_checkpoint(checkpoint).model.regresses


def load_replay(checkpoint: str | Path | None, budget: int | None, delay: int, device: str | None) -> Feed:
    from tfmcache.serving.replay import Replay  # Imports torch.

    return Replay(checkpoint=checkpoint, budget=budget, delay=delay, device=device).feed


def _check_target(stream: StreamFile, has_labels: Any) -> None:
    if not has_labels or len(stream.labels) == 1:
        held = f"only one class, {stream.labels[0][:40]!r}" if stream.labels else "no labels"
        raise InputError(f"the target {stream.target!r} has {held}; name the label column with --target")


def _parser() -> Parser:
    parser = Parser(prog="tfmcache evaluate", description=__doc__)
    add = parser.add_argument
    add("path", metavar="FILE", help="CSV, TSV, ARFF, JSON Lines, libsvm or Parquet; - for standard input")
    add("--target", metavar="NAME", help="the label column (default: the last)")
    add(
        "--task", choices=TASKS, help="(default: regression if the target holds too many numbers for classes)"
    )
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the shipped one)")
    add("--budget", metavar="B", type=int, help="rows remembered (default: the model's own)")
    add("--delay", metavar="D", type=int, default=0, help="rows until a label arrives (default: 0)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--predictions", metavar="OUT.csv", help="write every row's prediction; - for standard output")
    add("--probabilities", metavar="OUT.csv", help="write every class's probability; - for standard output")
    add("--plot", metavar="OUT.png", help="draw the scores along the stream; also .svg, .pdf, .jpg")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--text", metavar="NAME", action="append", default=[], help="read a column as categories; repeatable")
    add("--encoding", default="utf-8-sig", help="of a text file, such as cp1252 (default: UTF-8)")
    add = parser.add_argument_group("CSV and TSV", "Worked out from the file unless given.").add_argument
    add("--separator", metavar="CHARACTER", type=lambda text: TABS.get(text, text), help="or 'tab'")
    add("--header", metavar="LINE", type=int, help="the line with the column names; 0 for none")
    add("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    add("--date-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    return parser


def main(arguments: Sequence[str]) -> None:
    given = vars(_parser().parse_args(arguments))
    options = ReadOptions(**{field.name: given.pop(field.name) for field in fields(ReadOptions)})
    as_json = given.pop("json")
    scores = evaluate(options=options, **given)
    report = json.dumps(scores, indent=2, allow_nan=False) if as_json else outputs.format_scores(scores)
    print(report, file=outputs.free_channel(given["predictions"], given["probabilities"]))
