"""What every file format is read into: named columns of raw values, a batch of rows at a time."""

import difflib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from tfmcache.errors import InputError, unknown
from tfmcache.limits import MAX_COLUMNS
from tfmcache.streams.values import Column

Note = Callable[[str], None]  # Tells the user of a decision that the file left open.
TASKS = ("classification", "regression")
SAMPLE_ROWS = 200  # from which a file's format and layout are worked out


@dataclass(frozen=True)
class ReadOptions:
    """What is left at its default is worked out from the file."""

    target: str | None = None
    separator: str | None = None
    header: int | None = None  # the line that holds the column names; 0 for none
    decimal: str | None = None
    date_format: str | None = None
    text: Sequence[str] = ()  # columns to read as categories, whatever they hold
    encoding: str = "utf-8-sig"
    task: str | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *TASKS):
            raise unknown("task", self.task, TASKS)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"the separator must be one character, such as ';', not {self.separator!r}")
        try:
            "text".encode(self.encoding)
        except LookupError:
            raise InputError(f"{self.encoding!r} is no text encoding; try utf-8, utf-16 or cp1252") from None


class FileBatch(NamedTuple):
    columns: dict[str, Column]
    lines: Sequence[int]  # where each row starts in the file


class Table(NamedTuple):
    names: list[str]  # the columns known at the start; the last is the default target
    batches: Iterator[FileBatch]
    textual: bool = False  # a column that comes as a tuple is text, which may spell numbers and dates
    absent: float = math.nan  # a column's value in the rows before it appears
    place: str = "line"


def batch_rows(width: int) -> int:
    return max(256, min(8192, 2**17 // max(width, 1)))


def transposed(rows: Iterable[tuple[int, Sequence[Any]]], names: Sequence[str]) -> Iterator[FileBatch]:
    """Numbered rows to batches."""
    rows = iter(rows)
    while batch := list(islice(rows, batch_rows(len(names)))):
        lines, cells = zip(*batch, strict=True)
        yield FileBatch(dict(zip(names, zip(*cells, strict=True), strict=True)), lines)


def check_names(names: Sequence[str]) -> None:
    if len(names) - 1 > MAX_COLUMNS:
        raise InputError(f"{len(names) - 1:,} feature columns, and a stream holds at most {MAX_COLUMNS:,}")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two columns are named {repeated[0]!r}; rename one")


def find_column(names: Sequence[str], wanted: str) -> str:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    if close := alike or difflib.get_close_matches(wanted, names, n=1):
        raise InputError(f"no column is named {wanted!r}; did you mean {close[0]!r}?")
    shown = names if len(names) <= 12 else [*names[:6], "...", *names[-3:]]
    raise InputError(f"no column is named {wanted!r}; the columns are {', '.join(shown)}")
