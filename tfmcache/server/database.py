"""A shard's SQLite file: its tables, opening it, and making it anew."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import product
from pathlib import Path

from tfmcache.errors import InputError

FORMAT_VERSION = 2
PAGE_BYTES = 4096
WAL_BYTES = 16 * 2**20  # Each operation rewrites three pages of its stream; a long log copies them once.

TABLES = {  # what a stream's numbers stand for in each
    "secrets": "0",
    "profiles": "0",
    "snapshots": "0 says how far the snapshot goes, and the others are its parts",
    "log": "the predictions and labels since the snapshot, in order",
    "rows": "the row ids: a row waits here, and leaves its label so that a repeat is recognised",
    "keys": "hashes of callers' keys",
    "key_order": "the same keys as they came, so that the oldest can go",
}
_SCHEMA = [
    "CREATE TABLE made_with (setting TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE trash (stream INTEGER PRIMARY KEY)",  # deleted streams whose entries still take room
    *(
        f"CREATE TABLE {table} (stream INT, number INT, content BLOB, PRIMARY KEY (stream, number))"
        # Without a rowid, comparing two keys would read whole snapshots.
        + ("" if table == "snapshots" else " WITHOUT ROWID")
        for table in TABLES
    ),
    f"PRAGMA user_version = {FORMAT_VERSION}",
]


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=1, isolation_level=None, cached_statements=256)
    try:
        db.text_factory = lambda text: text.decode(errors="replace")  # one flipped bit makes a blob text
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = OFF")
        db.execute(f"PRAGMA journal_size_limit = {2 * WAL_BYTES}")
        db.execute(f"PRAGMA wal_autocheckpoint = {WAL_BYTES // PAGE_BYTES}")
        db.execute(f"PRAGMA cache_size = {WAL_BYTES // PAGE_BYTES}")
    except sqlite3.Error:
        db.close()
        raise
    return db


def format_version(db: sqlite3.Connection) -> int:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not 1 <= version <= FORMAT_VERSION:
        raise InputError(f"it has store format {version}, and this tfmcache reads 1 to {FORMAT_VERSION}")
    return version


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:  # commits, or rolls back on any error
        yield


def rebuild(path: Path, fill: Callable[[sqlite3.Connection], None] = lambda _: None) -> None:
    """Put a new file in the place of `path`, all at once. `fill` closes the old one, if it reads it."""
    partial = path.with_suffix(".new")  # a fixed name, so that the next try clears away what a crash left
    for leftover in path.parent.glob(f"{partial.name}*"):
        leftover.unlink()
    partial.touch(0o600)  # SQLite gives its other files the same mode
    try:
        with closing(sqlite3.connect(partial, isolation_level=None)) as db:
            db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            with transaction(db):
                for statement in _SCHEMA:
                    db.execute(statement)
                fill(db)
        if (wal := path.with_name(f"{path.name}-wal")).exists() and wal.stat().st_size:
            raise InputError(f"{wal.name} would be applied to the wrong file; move it away")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def salvage(path: Path, uids: set[int]) -> None:
    """Rebuild the file from whatever can still be read of these streams."""

    def readable(old: sqlite3.Connection, query: str) -> Iterator[tuple]:
        with suppress(sqlite3.DatabaseError):
            yield from old.execute(query)

    def fill(db: sqlite3.Connection) -> None:
        try:
            old = connect(path)
        except sqlite3.OperationalError:  # in use, or out of reach: not damage
            raise
        except sqlite3.DatabaseError:
            raise InputError(
                "nothing in it can be read; restore a backup, or move it away to give up its streams"
            ) from None
        with closing(old):
            if old.execute("PRAGMA user_version").fetchone()[0] not in (0, FORMAT_VERSION):
                raise InputError(f"--salvage reads only store format {FORMAT_VERSION}")
            db.executemany("REPLACE INTO made_with VALUES (?, ?)", readable(old, "SELECT * FROM made_with"))
            listed = {uid for (uid,) in readable(old, "SELECT stream FROM profiles") if type(uid) is int}
            for uid, table in product(uids | listed, TABLES):
                entries = readable(old, f"SELECT * FROM {table} WHERE stream = {uid}")
                db.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?, ?, ?)", entries)

    rebuild(path, fill)
