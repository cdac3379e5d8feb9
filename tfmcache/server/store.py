"""One shard's SQLite file. A stream is its last snapshot plus the log of the rows learned since."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tfmcache.errors import InputError

FORMAT_VERSION = 1
SNAPSHOT_PART_BYTES = 64 * 2**20  # SQLite holds at most 1 GB in a value

_SCHEMA = [  # records, features and labels are JSON
    "CREATE TABLE made_with (setting TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE streams (name TEXT PRIMARY KEY, record BLOB) WITHOUT ROWID",
    # A labelled row gives up its features and keeps its label, so that a repeat is recognised.
    "CREATE TABLE rows (stream INT, number INT, features BLOB, label BLOB,"
    " PRIMARY KEY (stream, number)) WITHOUT ROWID",
    "CREATE TABLE log (stream INT, number INT, features BLOB, label BLOB,"
    " PRIMARY KEY (stream, number)) WITHOUT ROWID",
    "CREATE TABLE snapshots (stream INT, part INT, content BLOB, PRIMARY KEY (stream, part))",
]


@dataclass
class Record:
    """All that is known of a stream without loading its cache."""

    name: str
    key: int  # random, so that a deleted stream's row ids mean nothing to its successor
    predicted: int = 0  # rows given an id; they are numbered from 1
    newest_labelled: int = 0
    learned: int = 0
    waiting: int = 0
    expired: int = 0
    columns: int = 0
    classes: list[Any] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return self.predicted - self.newest_labelled


class Store:
    def __init__(self, path: Path, made_with: dict[str, str]) -> None:
        """`made_with` holds the settings that an existing file must share."""
        self.db = sqlite3.connect(path, timeout=1, isolation_level=None)
        try:
            # The lock keeps a second server out, and the system frees it however this process ends.
            self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute("PRAGMA synchronous = FULL")
            self.db.execute(f"PRAGMA journal_size_limit = {SNAPSHOT_PART_BYTES}")
            with self.transaction():
                self._create_or_check(made_with)
        except (sqlite3.DatabaseError, InputError) as error:
            self.db.close()
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another server is using it" if busy else error
            raise InputError(f"cannot open {path}: {cause}") from None

    def _create_or_check(self, made_with: dict[str, str]) -> None:
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version == 0:
            for statement in [*_SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"]:
                self.db.execute(statement)
            self.db.executemany("INSERT INTO made_with VALUES (?, ?)", made_with.items())
        elif version != FORMAT_VERSION:
            raise InputError(f"it has store format {version}, and this tfmcache reads {FORMAT_VERSION}")
        for setting, value in self.db.execute("SELECT * FROM made_with ORDER BY rowid").fetchall():
            if value != made_with[setting]:
                raise InputError(
                    f"it was made with --{setting} {value}, not {made_with[setting]}; "
                    "go back to that, or name another --data folder"
                )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:  # commits, or rolls back on any error
            yield

    def count(self) -> int:
        return self.db.execute("SELECT count(*) FROM streams").fetchone()[0]

    def find(self, name: str) -> Record | None:
        found = self.db.execute("SELECT record FROM streams WHERE name = ?", (name,)).fetchone()
        return found and Record(**from_json(found[0]))

    def page(self, after: str, limit: int) -> list[Record]:
        found = self.db.execute(
            "SELECT record FROM streams WHERE name > ? ORDER BY name LIMIT ?", (after, limit)
        )
        return [Record(**from_json(text)) for (text,) in found]

    def put(self, record: Record) -> None:
        self.db.execute("REPLACE INTO streams VALUES (?, ?)", (record.name, to_json(vars(record))))

    def delete(self, record: Record) -> None:
        self.db.execute("DELETE FROM streams WHERE name = ?", (record.name,))
        for table in ("rows", "log", "snapshots"):
            self.db.execute(f"DELETE FROM {table} WHERE stream = ?", (record.key,))

    def add_row(self, key: int, number: int, features: dict[str, Any]) -> None:
        self.db.execute("INSERT INTO rows VALUES (?, ?, ?, NULL)", (key, number, to_json(features)))

    def find_row(self, key: int, number: int) -> tuple[Any, Any] | None:
        """(features, None) while the row waits, and (None, label) afterwards."""
        found = self.db.execute(
            "SELECT features, label FROM rows WHERE stream = ? AND number = ?", (key, number)
        ).fetchone()
        return found and (found[0] and from_json(found[0]), found[1] and from_json(found[1]))

    def expire_rows(self, key: int, through: int) -> int:
        """Forget the rows up to a number, and return how many of them were still waiting."""
        gone = self.db.execute(
            "DELETE FROM rows WHERE stream = ? AND number <= ? RETURNING label", (key, through)
        )
        # Tested here, because SQLite 3.40 gets `RETURNING label IS NULL` wrong on such a table.
        return sum(label is None for (label,) in gone)

    def log_row(self, record: Record, features: dict[str, Any], label: Any) -> None:
        self.db.execute(
            "INSERT INTO log VALUES (?, ?, ?, ?)",
            (record.key, record.learned, to_json(features), to_json(label)),
        )

    def log_label(self, record: Record, number: int, label: Any) -> None:
        """Move a waiting row's features to the log."""
        values = (record.key, number, to_json(label))
        row = "WHERE stream = ?1 AND number = ?2"
        self.db.execute(
            f"INSERT INTO log SELECT ?1, ?4, features, ?3 FROM rows {row}", (*values, record.learned)
        )
        self.db.execute(f"UPDATE rows SET features = NULL, label = ?3 {row}", values)

    def read_log(self, key: int) -> Iterator[tuple[dict[str, Any], Any]]:
        found = self.db.execute("SELECT features, label FROM log WHERE stream = ? ORDER BY number", (key,))
        return ((from_json(features), from_json(label)) for features, label in found)

    def read_snapshot(self, key: int) -> bytes | None:
        parts = self.db.execute("SELECT content FROM snapshots WHERE stream = ? ORDER BY part", (key,))
        return b"".join(content for (content,) in parts) or None

    def write_snapshot(self, key: int, snapshot: bytes) -> None:
        """The snapshot holds every logged row, so it replaces the log."""
        for table in ("log", "snapshots"):
            self.db.execute(f"DELETE FROM {table} WHERE stream = ?", (key,))
        for start in range(0, len(snapshot), SNAPSHOT_PART_BYTES):
            part = memoryview(snapshot)[start : start + SNAPSHOT_PART_BYTES]
            self.db.execute("INSERT INTO snapshots VALUES (?, ?, ?)", (key, start, part))
