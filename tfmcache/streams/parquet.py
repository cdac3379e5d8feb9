"""Parquet, a batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tfmcache.errors import InputError
from tfmcache.streams.table import FileBatch, Table, batch_rows
from tfmcache.streams.values import Column


def read_parquet(source: IO[bytes]) -> Table:
    with _reporting_damage():
        # With these two settings even a file that is one huge row group is read piece by piece.
        file = pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False)
    names = _column_names(file.schema_arrow)

    def batches() -> Iterator[FileBatch]:
        done = 0
        with _reporting_damage():
            for batch in file.iter_batches(batch_rows(len(names)), use_threads=False):
                yield FileBatch({n: _values(batch[n]) for n in names}, range(done + 1, done + len(batch) + 1))
                done += len(batch)

    return Table(names, batches(), place="row")


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise InputError(f"the Parquet file is damaged or cut short ({error})") from None


def _column_names(schema: pa.Schema) -> list[str]:
    for field in schema:
        if pa.types.is_nested(field.type):
            raise InputError(f"column {field.name!r} is nested ({field.type}); give each value a column")
    # pandas stores its index last, where it would be taken for the target. An unnamed one is no feature.
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    return sorted(names, key=lambda name: name not in index)


def _values(column: pa.Array) -> Column:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or column.type == pa.bool_():
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()
