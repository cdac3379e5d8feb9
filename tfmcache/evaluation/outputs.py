"""What `tfmcache evaluate` prints and writes."""

import csv
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from tfmcache.atomic import replacing
from tfmcache.errors import InputError
from tfmcache.evaluation.metrics import RANKING_SCORES, Card, RegressionCard, answers
from tfmcache.streams.files import STANDARD_INPUT

PLOT_FORMATS = (".png", ".svg", ".pdf", ".jpg")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d{0,3}[1-9])?")
_FORMULA_OR_VALUE = re.compile(r"[=+\-@].*|\.?\d[\d\s.,:/eE%+-]*", re.DOTALL)
# fmt: off
_NAMES = {
    "accuracy": "accuracy", "no_change": "  No-Change", "majority": "  Majority",
    "balanced_accuracy": "balanced accuracy", "kappa": "kappa", "kappa_t": "temporal kappa",
    "roc_auc": "ROC-AUC", "average_precision": "average precision", "log_loss": "log loss",
    "calibration_error": "calibration error", "ms_per_row": "ms per row",
}
_REGRESSION_NAMES = {
    "r2": "R2", "mae": "MAE", "rmse": "RMSE", "coverage": "in 90% interval", "width": "its mean width",
    "ms_per_row": "ms per row",
}
# fmt: on

# Takes a chunk's y and answers, and the names of any classes.
Write = Callable[[np.ndarray, np.ndarray, Sequence[str]], None]


def is_standard_output(path: str | Path) -> bool:
    with suppress(OSError):
        return path == "-" or os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    return False


def is_pipe(path: str | Path) -> bool:
    return is_standard_output(path) or (Path(path).exists() and not Path(path).is_file())


def free_channel(*outputs: str | Path | None) -> TextIO:
    """Where a command's own report goes: to standard error if an output has taken standard output."""
    return sys.stderr if any(map(is_standard_output, filter(None, outputs))) else sys.stdout


def check_outputs(
    outputs: Sequence[str | Path | None], inputs: Sequence[str | Path | None], new_folders: bool = False
) -> None:
    """Refuses, before any work is done, an output that cannot be written or would destroy an input."""
    read, wanted = [], [output for output in outputs if output]
    for source in filter(None, inputs):
        with suppress(OSError):  # A missing input has its own message.
            read.append(os.stat(sys.stdin.fileno() if source == STANDARD_INPUT else source))
    for path in (Path(output) for output in wanted if output != "-"):
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file to write")
        if not (new_folders or path.parent.is_dir()):
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
        if path.exists() and any(os.path.samestat(path.stat(), stat) for stat in read):
            raise InputError(f"{path} is an input; write to another file")
    if len({is_standard_output(path) or Path(path).resolve() for path in wanted}) < len(wanted):
        raise InputError("the outputs need a file each")


@contextmanager
def writing_predictions(path: str | Path) -> Iterator[Write]:
    """One CSV line for each row read; what is missing is empty."""
    with writing_text(path) as file:
        table, numbers = csv.writer(file, lineterminator="\n"), count()

        def write(y: np.ndarray, given: np.ndarray, labels: Sequence[str]) -> None:
            rows: Iterable[Sequence[Any]]
            if y.dtype.kind == "f":
                header = ["row", "target", "prediction", "low", "high"]
                rows = (
                    [value if value == value else "" for value in row] for row in np.c_[y, given].tolist()
                )
            else:
                header, names = ["row", "label", "prediction", "probability"], _names(labels)
                confidence = [f"{p:.6f}" if p else "" for p in given.max(axis=1, initial=0).tolist()]
                rows = zip(names[y], names[answers(given)], confidence, strict=True)
            for row in rows:
                if not (number := next(numbers)):
                    table.writerow(header)
                table.writerow([number + 1, *row])

        yield write


@contextmanager
def writing_probabilities(path: str | Path) -> Iterator[Write]:
    """A CSV column for each class. Rows wait on disk, because the last one may bring a new class."""
    with writing_text(path) as file, tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as waiting:
        header = ["row", "label"]

        def write(y: np.ndarray, probabilities: np.ndarray, labels: Sequence[str]) -> None:
            header[2:] = [f"p_{label}" for label in labels]
            rows = zip(_names(labels)[y], probabilities, strict=True)
            csv.writer(waiting).writerows([label, *row.tolist()] for label, row in rows)

        yield write
        waiting.seek(0)
        table = csv.writer(file, lineterminator="\n")
        table.writerow(header)
        for number, row in enumerate(csv.reader(waiting), 1):
            table.writerow([number, *row, *[0.0] * (len(header) - 1 - len(row))])


@contextmanager
def writing_text(path: str | Path) -> Iterator[TextIO]:
    if is_standard_output(path):
        yield sys.stdout
    else:
        with replacing(Path(path)) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            yield file


def _names(labels: Sequence[str]) -> np.ndarray:
    return np.array([*map(spreadsheet_text, labels), ""], object)  # Code -1 finds the empty name.


def spreadsheet_text(label: str) -> str:
    """An apostrophe stops a spreadsheet from running "=A1" or rewriting "007" and "1-2"."""
    return f"'{label}" if _FORMULA_OR_VALUE.fullmatch(label) and not _PLAIN_NUMBER.fullmatch(label) else label


def format_scores(scores: dict[str, Any]) -> str:
    counts = "target {target!r}: {rows:,} rows read, {scored:,} scored, {unlabelled:,} without a label"
    if scores["task"] == "regression":
        lines = [
            f"{counts.format(**scores)}; regression",
            f"{'':<18}{'tfmcache':>12}  last target running mean",
        ]
        for key, name in _REGRESSION_NAMES.items():
            keys = [
                column for column in (key, f"last_target_{key}", f"running_mean_{key}") if column in scores
            ]
            lines.append(f"{name:<18}" + " ".join(_figure(scores[key], "12.5g").rjust(12) for key in keys))
        return "\n".join(lines)
    positive = scores["positive_class"]
    ranked = "mean over classes, each against the rest" if positive is None else f"positive: {positive!r}"
    lines = [f"{counts.format(**scores)}; {len(scores['classes'])} classes"]
    for key, name in _NAMES.items():
        remark = f"  ({ranked})" if key in RANKING_SCORES and scores[key] is not None else ""
        lines.append(f"{name:<18}{_figure(scores[key])}{remark}")
    lines.append("\n   scored    recall   ROC-AUC avg prec.  class")
    for label, row in scores["per_class"].items():
        figures = " ".join(_figure(row[key]) for key in ("recall", *RANKING_SCORES))
        lines.append(f"{row['scored']:9,} {figures}  {label!r}")
    return "\n".join(lines)


def _figure(score: float | None, style: str = "9.4f") -> str:
    return "undefined" if score is None else format(score, style)


def draw(card: Card, title: str, path: Path) -> None:
    """The score along the stream; under a regression's, its last rows with their intervals."""
    from matplotlib.figure import Figure  # Slow to import. Unlike pyplot, it needs no display.

    regresses, curve = isinstance(card, RegressionCard), card.curve()
    figure = Figure(figsize=(8, 7 if regresses else 4), layout="constrained")
    axes, *below = figure.subplots(1 + regresses, squeeze=False).flat
    ends = curve.pop("row")
    for (name, points), width in zip(curve.items(), (2, 1, 1), strict=True):
        axes.plot(
            ends,
            _drawable(points),
            "o-" if len(ends) < 20 else "-",
            label=name,
            linewidth=width,
            zorder=1 + width,
        )
    axes.set_title(title, parse_math=False)
    axes.set_ylabel(f"{'mean absolute error' if regresses else 'accuracy'} in each window")
    if isinstance(card, RegressionCard):
        row, y, value, low, high = _drawable(card.newest_rows.T)
        below[0].fill_between(row, low, high, alpha=0.25, linewidth=0, label="90% interval")
        below[0].plot(row, value, linewidth=1, label="prediction")
        below[0].plot(row, y, "k.", markersize=3, label="target")
    for panel in figure.axes:
        panel.set_xlabel("row")
        panel.grid(alpha=0.3)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
    figure.savefig(path, dpi=150)


def _drawable(values: Any) -> np.ndarray:
    return np.clip(values, -1e300, 1e300)  # Matplotlib's margins and ticks overflow beyond.
