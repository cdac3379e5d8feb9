"""A stream's entries in the tables, each sealed with the stream's own secret.

The seal shows whether an entry was altered or misplaced. And since SQLite leaves stray copies of what it
moves between pages, even with `secure_delete`, wiping the secret is what makes a deleted stream unreadable.
"""

import hashlib
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic_core import from_json, to_json

from tfmcache.server.database import PAGE_BYTES

SECRET_BYTES, NONCE_BYTES = 32, 12
STATEMENT_ROWS = 32  # few, so that a statement of every length stays prepared
SNAPSHOT_PART_BYTES = 16 * 2**20  # SQLite holds at most 1 GB in a value


class Event(NamedTuple):
    """An entry of the log: a row that was learned, or one that was predicted and kept."""

    features: dict[str, Any]
    label: Any = None
    gap: int = 0


class KeptRow(NamedTuple):
    """Its features and guesses while it waits, and afterwards only its label."""

    features: dict[str, Any] | None
    label: Any = None
    guesses: Any = None


class Damage(Exception):
    """Some of what a stream stored is lost or altered."""


class Entries:
    """`put` and `remove` wait in memory until `flush`. Reading a bad page would spoil an open transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.pending: defaultdict[int, dict[tuple[str, int], bytes | None]] = defaultdict(dict)  # by stream
        self._nonces: list[bytes] = []
        self._secret = lru_cache(2**14)(self._read_secret)

    def create(self, uid: int) -> None:
        # The padding pushes the secret onto a page of its own, which SQLite never moves.
        self.pending[uid]["secrets", 0] = bytes(PAGE_BYTES) + os.urandom(SECRET_BYTES)

    def wipe(self, uid: int) -> None:
        self.db.execute("PRAGMA secure_delete = ON")
        try:
            self.db.execute("DELETE FROM secrets WHERE stream = ?", (uid,))
        finally:
            self.db.execute("PRAGMA secure_delete = OFF")
        self._secret.cache_clear()

    def fingerprint(self, uid: int, value: Any) -> int:
        hashed = hashlib.blake2b(to_json(value), digest_size=8, key=self._secret(uid)[0])
        return int.from_bytes(hashed.digest(), signed=True)

    def put(self, table: str, uid: int, number: int, value: Any) -> int:
        """Returns the bytes it takes."""
        sealed = self.pending[uid][table, number] = self._seal(table, uid, number, to_json(value))
        return len(sealed)

    def remove(self, table: str, uid: int, number: int) -> None:
        self.pending[uid][table, number] = None

    def get(self, table: str, uid: int, number: int) -> Any:
        return from_json(self.read(table, uid, number))

    def has(self, table: str, uid: int, number: int) -> bool:
        return self._sealed(table, uid, number) is not None

    def read(self, table: str, uid: int, number: int) -> bytes:
        if (sealed := self._sealed(table, uid, number)) is None:
            raise Damage(f"entry {number} of the table {table} is lost")
        try:
            nonce, content = sealed[:NONCE_BYTES], memoryview(sealed)[NONCE_BYTES:]
            return self._secret(uid)[1].decrypt(nonce, content, f"{table} {number}".encode())
        except (InvalidTag, TypeError, ValueError):
            raise Damage(f"entry {number} of the table {table} was altered") from None

    def flush(self, uids: Iterable[int]) -> None:
        """Write what is pending for these streams, within the caller's transaction."""
        written, removed = defaultdict[str, list[Any]](list), defaultdict(list)
        for uid in uids:
            for (table, number), sealed in self.pending[uid].items():
                if sealed is None:
                    removed[table].append((uid, number))
                else:
                    written[table] += uid, number, sealed
        for table, places in removed.items():
            self.db.executemany(f"DELETE FROM {table} WHERE stream = ? AND number = ?", places)
        # Not `executemany`, which gives up the GIL for every row, and then waits for the event loop.
        for table, values in written.items():
            for start in range(0, len(values), 3 * STATEMENT_ROWS):
                part = values[start : start + 3 * STATEMENT_ROWS]
                self.db.execute(
                    f"REPLACE INTO {table} VALUES {','.join(['(?,?,?)'] * (len(part) // 3))}", part
                )

    def read_snapshot(self, uid: int) -> tuple[bytes | None, int]:
        """The snapshot, and how many of the log's entries it stands for."""
        if not self.has("snapshots", uid, 0):
            return None, 0
        logged, parts = self.get("snapshots", uid, 0)
        return b"".join(self.read("snapshots", uid, part + 1) for part in range(parts)), logged

    def write_snapshot(self, uid: int, snapshot: bytes, logged: int) -> None:
        """Replace the log's first entries, within the caller's transaction."""
        self.db.execute("DELETE FROM log WHERE stream = ? AND number <= ?", (uid, logged))
        self.db.execute("DELETE FROM snapshots WHERE stream = ?", (uid,))
        starts = range(0, len(snapshot), SNAPSHOT_PART_BYTES)
        parts = [memoryview(snapshot)[start : start + SNAPSHOT_PART_BYTES] for start in starts]
        for number, part in enumerate([memoryview(to_json([logged, len(parts)])), *parts]):
            sealed = self._seal("snapshots", uid, number, part)
            self.db.execute("INSERT INTO snapshots VALUES (?, ?, ?)", (uid, number, sealed))

    def _seal(self, table: str, uid: int, number: int, content: bytes | memoryview) -> bytes:
        if not self._nonces:
            self._nonces = re.findall(b"(?s).{%d}" % NONCE_BYTES, os.urandom(1024 * NONCE_BYTES))
        nonce = self._nonces.pop()
        return nonce + self._secret(uid)[1].encrypt(nonce, content, f"{table} {number}".encode())

    def _sealed(self, table: str, uid: int, number: int) -> bytes | None:
        if (table, number) in self.pending.get(uid, ()):
            return self.pending[uid][table, number]
        try:
            query = f"SELECT content FROM {table} WHERE stream = ? AND number = ?"
            found = self.db.execute(query, (uid, number)).fetchone()
        except (sqlite3.DatabaseError, MemoryError) as error:
            raise Damage(f"the table {table} cannot be read ({error})") from None
        return found and found[0]

    def _read_secret(self, uid: int) -> tuple[bytes, AESGCM]:
        padded = self._sealed("secrets", uid, 0)
        if not isinstance(padded, bytes) or len(padded) != PAGE_BYTES + SECRET_BYTES:
            raise Damage("the secret that seals its entries is lost")
        return padded[PAGE_BYTES:], AESGCM(padded[PAGE_BYTES:])
