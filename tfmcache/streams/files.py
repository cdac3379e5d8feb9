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
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.arff import read_arff
from tfmcache.streams.delimited import read_delimited
from tfmcache.streams.table import Batch, Note, ReadOptions
from tfmcache.streams.target import Target
from tfmcache.streams.values import RowEncoder

STANDARD_INPUT = "-"


class Chunk(NamedTuple):
    x: np.ndarray  # (rows, columns) float64, NaN for missing; later chunks may be wider
    y: np.ndarray  # (rows,) int64, -1 for no label


class StreamFile:
    """Iterates once over the chunks of a CSV, TSV, ARFF or Parquet file, or of "-" for standard input.

    `labels[code]` names each class read so far, and `note` is told of every guess about the file.
    """

    def __init__(
        self, path: str | Path, options: ReadOptions | None = None, note: Note | None = None
    ) -> None:
        self.path, self._options = str(path), options or ReadOptions()
        self._note = note or logging.getLogger(__name__).warning
        self.labels: list[str] = []
        self.rows_read = 0
        self.fraction_read: float | None = None  # unknown for a pipe

    def __iter__(self) -> Iterator[Chunk]:
        name = "standard input" if self.path == STANDARD_INPUT else self.path
        try:
            with ExitStack() as stack:
                if self.path == STANDARD_INPUT:
                    yield from self._chunks(sys.stdin.buffer, 0, stack)
                else:
                    raw = stack.enter_context(open(self.path, "rb"))
                    yield from self._chunks(raw, os.path.getsize(self.path) if raw.seekable() else 0, stack)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except UnicodeError as error:
            raise InputError(
                f"{name}: not {self._options.encoding.removesuffix('-sig')} text ({error}); "
                "save it as UTF-8, or pass --encoding, such as cp1252 or utf-16"
            ) from None
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{name}: the compressed file is damaged or cut short ({error})") from None

    def _chunks(self, raw: Any, size: int, stack: ExitStack) -> Iterator[Chunk]:
        batches, place = self._batches(raw, stack)
        encoder, target = RowEncoder(), Target(self._note, place)
        self.labels = target.classes.labels
        for batch in batches:
            y = target.codes(batch.labels, batch.lines)
            self.fraction_read = raw.tell() / size if size else None
            self.rows_read += len(y)
            for x in encoder.learn_columns(batch.features, y >= 0):
                yield Chunk(x, y[: len(x)])
                y = y[len(x) :]
        if not self.rows_read:
            raise InputError("the file has no rows of data")

    def _batches(self, raw: Any, stack: ExitStack) -> tuple[Iterator[Batch], str]:
        """The format is told by the content, so that pipes and odd extensions work."""
        buffered = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        start = buffered.peek(8)
        if start.startswith((b"PAR1", b"PK\x03\x04")) and not raw.seekable():
            raise InputError("Parquet and ZIP cannot be read from a pipe; give the file's path")
        if start.startswith(b"PAR1\x15"):
            from tfmcache.streams.parquet import read_parquet  # pyarrow is slow to import.

            return read_parquet(buffered, self._options), "row"
        for magic, unpack in _UNPACKERS.items():
            if start.startswith(magic):
                buffered = stack.enter_context(unpack(buffered))
        text = io.TextIOWrapper(buffered, self._options.encoding, newline="")
        stack.callback(text.detach)  # Standard input is not ours to close.
        head = []
        for line in text:
            head.append(line)
            if line.strip() and not line.lstrip().startswith("%"):
                break
        lines = chain(head, text)
        if head and head[-1].lstrip().lower().startswith(("@relation", "@attribute")):
            return read_arff(lines, self._options), "line"
        return read_delimited(lines, self._options, self._note), "line"


def load_arrays(path: str | Path, target: str | None = None, limit: int | None = None) -> Chunk:
    """The whole file, or its first `limit` rows. Columns are in the natural order of their names."""
    chunks, rows = [], 0
    for x, y in StreamFile(path, ReadOptions(target)):
        keep = len(y) if limit is None else limit - rows
        chunks.append(Chunk(x[:keep], y[:keep]))
        rows += len(chunks[-1].y)
        if rows == limit:
            break
    width = chunks[-1].x.shape[1]
    padded = [np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=np.nan) for x, _ in chunks]
    return Chunk(np.concatenate(padded), np.concatenate([y for _, y in chunks]))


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
