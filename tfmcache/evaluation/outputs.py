"""The files that `tfmcache evaluate` writes."""

import csv
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np

from tfmcache.errors import InputError
from tfmcache.evaluation.metrics import answers
from tfmcache.streams.files import STANDARD_INPUT

PLOT_FORMATS = (".png", ".svg", ".pdf", ".jpg")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d{0,3}[1-9])?")
_FORMULA_OR_VALUE = re.compile(r"[=+\-@].*|\.?\d[\d\s.,:/eE%+-]*", re.DOTALL)


def check_outputs(outputs: Sequence[str | Path], inputs: Sequence[str | Path]) -> None:
    """Refuses, before any work is done, an output that cannot be written or would destroy an input."""
    read = []
    for source in inputs:
        with suppress(OSError):  # A missing input has its own message.
            read.append(os.stat(sys.stdin.fileno() if source == STANDARD_INPUT else source))
    for path in map(Path, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
        if path.exists() and any(os.path.samestat(path.stat(), stat) for stat in read):
            raise InputError(f"{path} is an input; write to another file")
    if len({Path(path).resolve() for path in outputs}) < len(outputs):
        raise InputError("the predictions and the plot need a file each")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A draft that becomes `path` on success, so that a failed run leaves an earlier result whole."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a terminal
        yield Path(path)
        return
    final = Path(path).resolve()
    draft = final.with_name(f".{final.stem}.{os.getpid()}{final.suffix}")
    try:
        draft.touch()
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


class PredictionWriter:
    """One CSV line for each row read; a missing label or answer is empty."""

    def __init__(self, file: TextIO) -> None:
        self._csv, self._rows = csv.writer(file, lineterminator="\n"), 0
        self._csv.writerow(["row", "label", "prediction", "probability"])

    def write(self, y: np.ndarray, probabilities: np.ndarray, labels: Sequence[str]) -> None:
        names = np.array([*map(spreadsheet_text, labels), ""], object)  # Code -1 finds the empty name.
        confidence = [f"{p:.6f}" if p else "" for p in probabilities.max(axis=1, initial=0).tolist()]
        rows = range(self._rows + 1, self._rows + len(y) + 1)
        self._csv.writerows(zip(rows, names[y], names[answers(probabilities)], confidence, strict=True))
        self._rows += len(y)


def spreadsheet_text(label: str) -> str:
    """An apostrophe stops a spreadsheet from running "=A1" or rewriting "007" and "1-2"."""
    return f"'{label}" if _FORMULA_OR_VALUE.fullmatch(label) and not _PLAIN_NUMBER.fullmatch(label) else label


def plot_curve(curve: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import. Unlike pyplot, it needs no display.

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(curve["row"]) < 20 else None
    for key, name, width in [
        ("accuracy", "tfmcache", 2),
        ("no_change", "No-Change", 1),
        ("majority", "Majority", 1),
    ]:
        axes.plot(curve["row"], curve[key], label=name, linewidth=width, marker=marker, zorder=1 + width)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="row", ylabel="accuracy in each window")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150)
