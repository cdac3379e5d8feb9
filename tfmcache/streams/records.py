"""JSON Lines and libsvm, whose rows each name their own columns."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.table import SAMPLE_ROWS, FileBatch, Table, batch_rows, check_names

_JSON_START = re.compile(r"""\s*(\{\s*(["'}]|$)|\[[^\]]*(,|$))""")
# Wider than the format, so that its relatives are refused instead of being read as tables.
_LIBSVM_ROW = re.compile(r"\s*[-+\w.]+(,\d+)*(\s+(\w+:[-+\w.]*|\|\w*))*\s*(#.*)?", re.DOTALL)


def is_json(head: Sequence[str]) -> bool:
    starts = [bool(_JSON_START.match(line)) for line in head if line.strip()]
    return any(starts[:1]) or 2 * sum(starts) > len(starts)


def read_json_lines(lines: Iterable[str]) -> Table:
    records = ((number, _record(line, number)) for number, line in enumerate(lines, 1) if line.strip())
    sample = list(islice(records, SAMPLE_ROWS))
    first = sample[0][1]
    later = dict.fromkeys(key for _, record in sample for key in record if key not in first)
    return Table([*later, *first], _json_batches(chain(sample, records)), textual=True)


def _record(line: str, number: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"line {number} is not JSON Lines, one flat object a line ({cause})") from None
    if not isinstance(record, dict):
        raise InputError(f"line {number} is not JSON Lines, which has one object a line")
    return record


def _flattened(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    flat = []
    for key, value in pairs:
        if type(value) is list:
            raise ValueError(f"{key!r} holds a list")
        if type(value) is dict:
            flat += [(f"{key}.{inner}", cell) for inner, cell in value.items()]
        else:
            flat.append((key, str(value).lower() if type(value) is bool else value))
    if len(record := dict(flat)) < len(flat):
        raise ValueError("a key is repeated")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_flattened)


def _json_batches(records: Iterable[tuple[int, dict[str, Any]]]) -> Iterator[FileBatch]:
    """A new key starts a batch, so that it gets its column at the row where a live stream would give it."""
    keys: set[str] = set()
    batch: dict[int, dict[str, Any]] = {}
    for number, record in records:
        if len(batch) == batch_rows(len(keys)) or not keys.issuperset(record):
            yield from _columns(batch, keys)
            batch, keys = {}, keys.union(record)
            check_names(list(keys))
        batch[number] = record
    yield from _columns(batch, keys)


def _columns(batch: dict[int, dict[str, Any]], keys: set[str]) -> Iterator[FileBatch]:
    columns: dict[str, Any] = {key: [record.get(key) for record in batch.values()] for key in sorted(keys)}
    for key, cells in columns.items():
        if (kinds := set(map(type, cells)) - {type(None)}) == {str}:
            columns[key] = tuple(cell or "" for cell in cells)
        elif kinds <= {float, int} and np.asarray([cell or 0 for cell in cells]).dtype != object:
            columns[key] = np.array(cells, float if None in cells else None)
    if batch:
        yield FileBatch(columns, list(batch))


def is_libsvm(head: Sequence[str]) -> bool:
    rows = [row for line in head if (row := line.partition("#")[0].strip())]
    fits = [row for row in rows if _LIBSVM_ROW.fullmatch(row)]
    return 2 * len(fits) > len(rows) and any(":" in row for row in fits)


def read_libsvm(lines: Iterable[str]) -> Table:
    rows = ((number, row) for number, line in enumerate(lines, 1) if (row := line.partition("#")[0].strip()))
    batches = _libsvm_batches(rows)
    first = next(batches)
    return Table(list(first.columns), chain([first], batches), absent=0.0)


def _libsvm_batches(rows: Iterator[tuple[int, str]]) -> Iterator[FileBatch]:
    indices = np.empty(0, int)
    spellings: dict[float, str] = {}  # "+1" and "1.0" are one label
    while batch := dict(islice(rows, batch_rows(len(indices)) if len(indices) else SAMPLE_ROWS)):
        x, y = _parse_libsvm(batch)
        indices = np.union1d(indices, x.indices)
        check_names(names := [*map(str, indices), "label"])
        dense = np.zeros((len(indices), len(y)))
        dense[indices.searchsorted(x.indices), np.arange(len(y)).repeat(np.diff(x.indptr))] = x.data
        words = (row.split(maxsplit=1)[0] for row in batch.values())
        labels = [spellings.setdefault(v, w) if v == v else None for v, w in zip(y, words, strict=True)]
        yield FileBatch(dict(zip(names, [*dense, labels], strict=True)), list(batch))


def _parse_libsvm(rows: dict[int, str]) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_svmlight_file  # Slow to import.

    try:
        return load_svmlight_file(io.BytesIO("\n".join(rows.values()).encode()), zero_based=True)
    except (ValueError, OverflowError) as error:
        if len(rows) > 1:
            for number, row in rows.items():  # scikit-learn does not say which line it was.
                _parse_libsvm({number: row})
        raise InputError(f"line {min(rows)} is not valid libsvm ({str(error)[:100]})") from None
