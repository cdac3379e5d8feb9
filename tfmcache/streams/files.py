"""A stream in a file, as chunks of numbers, in constant memory."""

import bz2
import gzip
import io
import logging
import lzma
import os
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.arff import is_arff, read_arff
from tfmcache.streams.cells import Category, is_missing, read_value, tidy
from tfmcache.streams.delimited import read_delimited
from tfmcache.streams.formats import TextColumn, decimal_mark
from tfmcache.streams.records import is_json, is_libsvm, read_json_lines, read_libsvm
from tfmcache.streams.table import SAMPLE_ROWS, FileBatch, Note, ReadOptions, Table, check_names, find_column
from tfmcache.streams.target import Target
from tfmcache.streams.values import Column, RowEncoder

STANDARD_INPUT = "-"
TASK_ROWS, TASK_CELLS = 8192, 2**19  # read ahead, up to either, to tell classes from amounts


class Chunk(NamedTuple):
    x: np.ndarray  # (rows, columns) float64, NaN for missing; later chunks may be wider
    y: np.ndarray  # (rows,) int64 class codes, -1 for no label; or float64 targets, NaN for none


def is_labelled(y: np.ndarray) -> np.ndarray:
    return ~np.isnan(y) if y.dtype.kind == "f" else y >= 0


class StreamFile:
    """Iterates once over the chunks of a file, or of "-" for standard input.

    From the first chunk on, `target` names the label column, `task` says what it holds, and `labels[code]`
    names each class so far. `note` is told of every guess.
    """

    def __init__(
        self, path: str | Path, options: ReadOptions | None = None, note: Note | None = None
    ) -> None:
        self.path, self._options = str(path), options or ReadOptions()
        self._note = note or logging.getLogger(__name__).warning
        self.target: str | None = None
        self.task: str | None = None
        self.labels: list[str] = []
        self.absent = np.nan  # a column's value in the rows before it appears
        self.rows_read = 0
        self.fraction_read: float | None = None  # unknown for a pipe

    def __iter__(self) -> Iterator[Chunk]:
        return (Chunk(x, y) for x, y, _ in self.with_tokens(False))

    def with_tokens(self, wanted: bool = True) -> Iterator[tuple[np.ndarray, np.ndarray, Any]]:
        """Each chunk's x and y, and its rows' categories and words: what `Replay.feed` takes."""
        encoder = RowEncoder()
        for features, y in self.raw_batches():
            blocks = list(encoder.learn_columns(features, is_labelled(y)))
            tokens = encoder.column_tokens(features, len(y)) if wanted else []
            for x in blocks:
                yield x, y[: len(x)], tokens[: len(x)]
                y, tokens = y[len(x) :], tokens[len(x) :]

    def raw_batches(self) -> Iterator[tuple[dict[str, Column], np.ndarray]]:
        """Each batch's features by name, as `RowEncoder` takes them, and its y."""
        name = "standard input" if self.path == STANDARD_INPUT else self.path
        try:
            with ExitStack() as stack:
                if self.path == STANDARD_INPUT:
                    yield from self._batches(sys.stdin.buffer, 0, stack)
                else:
                    raw = stack.enter_context(open(self.path, "rb"))
                    yield from self._batches(raw, os.path.getsize(self.path) if raw.seekable() else 0, stack)
        except InputError as error:
            raise type(error)(f"{name}: {error}") from None
        except UnicodeError as error:
            raise InputError(
                f"{name}: not {self._options.encoding.removesuffix('-sig')} text ({error}); "
                "save it as UTF-8, or pass --encoding, such as cp1252 or utf-16"
            ) from None
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{name}: the compressed file is damaged or cut short ({error})") from None

    def _batches(self, raw: Any, size: int, stack: ExitStack) -> Iterator[tuple[dict, np.ndarray]]:
        table, options = self._table(raw, stack), self._options
        check_names(table.names)
        if len(table.names) < 2:
            raise InputError("found fewer than two columns, for a feature and a label (see --separator)")
        if not table.textual and any(
            (options.separator, options.header, options.decimal, options.date_format)
        ):
            raise InputError("--separator, --header, --decimal and --date-format do not apply to this format")
        self.target = name = find_column(table.names, options.target or table.names[-1])
        as_text = {find_column(table.names, column) for column in options.text}
        target = Target(name, table, self._note, "classification" if name in as_text else options.task)
        first, rows = deque[FileBatch](), 0
        while rows < min(TASK_ROWS, TASK_CELLS / len(table.names)) and (batch := next(table.batches, None)):
            first.append(batch)
            rows += len(batch.lines)
        if not rows:
            raise InputError("the file has no rows of data")
        target.settle_task([batch.columns.get(name, ()) for batch in first], is_whole=batch is None)
        self.task, self.labels, self.absent = target.task, target.classes.labels, table.absent

        kept = as_text if self.task == "regression" else {name, *as_text}
        texts = [cells for key, cells in first[0].columns.items() if type(cells) is tuple and key not in kept]
        usual = decimal_mark(c for cells in texts[:50] if table.textual for c in cells[:SAMPLE_ROWS])
        amounts = TextColumn(name, lambda _: None, usual, options.decimal, as_text="another --target")
        reader = cache(lambda key: TextColumn(key, self._note, usual, options.decimal, options.date_format))
        for features, lines in chain((first.popleft() for _ in range(len(first))), table.batches):
            cells = features.pop(name, [None] * len(lines))
            y = (
                target.numbers(cells, lines, amounts)
                if self.task == "regression"
                else target.codes(cells, lines)
            )
            for key, cells in features.items():
                if key in as_text:
                    features[key] = _as_categories(cells)
                elif table.textual and type(cells) is tuple:
                    features[key] = reader(key).read(cells, lines)
            self.fraction_read = raw.tell() / size if size else None
            self.rows_read += len(y)
            yield features, y

    def _table(self, raw: Any, stack: ExitStack) -> Table:
        """The format is told by the content, so that pipes and odd extensions work."""
        options = self._options
        buffered = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        start = buffered.peek(8)
        if start.startswith((b"PAR1", b"PK\x03\x04")) and not raw.seekable():
            raise InputError("Parquet and ZIP cannot be read from a pipe; give the file's path")
        if start.startswith(b"PAR1\x15"):
            from tfmcache.streams.parquet import read_parquet  # pyarrow is slow to import.

            return read_parquet(buffered)
        for magic, unpack in _UNPACKERS.items():
            if start.startswith(magic):
                buffered = stack.enter_context(unpack(buffered))
        text = io.TextIOWrapper(buffered, options.encoding, newline="")
        stack.callback(text.detach)  # Standard input is not ours to close.
        head = list(islice(text, SAMPLE_ROWS))
        while head and head[-1].lstrip()[:1] in "%" and (line := text.readline()):  # ARFF's long comments
            head.append(line)
        if is_arff(head):
            return read_arff(chain(head, text))
        for fits, read in [(is_json, read_json_lines), (is_libsvm, read_libsvm)]:
            if options.separator is None and options.header is None and fits(head):
                return read(chain(head, text))
        return read_delimited(head, text, options, self._note)


def load_table(
    path: str | Path, target: str | None = None, limit: int | None = None, task: str | None = None
) -> tuple[dict[str, Column], np.ndarray]:
    """The raw features by name, and y, of the whole file or its first `limit` rows."""
    stream, batches = StreamFile(path, ReadOptions(target, task=task)), []
    for batch in stream.raw_batches():
        batches.append(batch)
        if limit is not None and stream.rows_read >= limit:
            break
    columns: dict[str, Column] = {}
    for name in batches[-1][0]:
        parts = [features.get(name, np.full(len(y), stream.absent)) for features, y in batches]
        numeric = all(isinstance(part, np.ndarray) for part in parts)
        columns[name] = (np.concatenate(parts) if numeric else list(chain(*parts)))[:limit]
    return columns, np.concatenate([y for _, y in batches])[:limit]


def load_arrays(
    path: str | Path, target: str | None = None, limit: int | None = None, task: str | None = None
) -> Chunk:
    """`load_table` as numbers. Columns are in the natural order of their names."""
    columns, y = load_table(path, target, limit, task)
    return Chunk(joined(RowEncoder().learn_columns(columns, is_labelled(y))), y)


def joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """An encoder's blocks as one array, in which a column is missing before it came into use."""
    parts = list(blocks)
    width = parts[-1].shape[1]
    return np.vstack([np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=np.nan) for x in parts])


def _as_categories(cells: Column) -> Column:
    # A column of whole numbers turns to floats in a batch with a gap.
    texts = (str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in cells)
    return [None if is_missing(read_value(text)) else Category(tidy(text)) for text in texts]


def _open_zip(raw: Any) -> Any:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise InputError("this is a workbook or an archive of several files; save the one table as CSV")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a rare method
        raise InputError(f"unpack this archive first ({error})") from None


def _open_zstd(raw: Any) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))


_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"PK\x03\x04": _open_zip,
}
