"""One shard's streams on disk. A stream is its profile, its last snapshot, and the log of what came since."""

import logging
import secrets
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import from_json, to_json

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.server import database
from tfmcache.server.database import transaction
from tfmcache.server.entries import Damage, Entries
from tfmcache.server.migration import copy_format_1
from tfmcache.server.profile import Profile

SPARE_BYTES = 2**20  # a disk with less room than this is full
CHORE_ENTRIES = 1000  # checked or swept at a go

logger = logging.getLogger("uvicorn.error")

WRITE_ERRORS = (sqlite3.OperationalError, OSError)  # the disk's doing; other SQLite errors are damage

Marks = dict[str, tuple[int, int]]  # by a stream's name: its uid, and the entries it has logged


def _line(marks: Marks) -> bytes:
    text = to_json(marks)
    return b"\n%08x%s" % (zlib.crc32(text), text)  # the break comes first, to end a line that was torn


class Ledger:
    """How far each stream was acknowledged, kept outside SQLite.

    SQLite takes a damaged write-ahead log for one that a crash cut short, and silently drops its commits.
    The ledger is written after each commit and never synced, so it can be behind the store but not ahead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.marks: Marks = {}
        for line in path.read_bytes().split(b"\n")[1:]:
            if line[8:] and line[:8] == b"%08x" % zlib.crc32(line[8:]):
                self.marks |= from_json(line[8:])
        self.file = path.open("ab", buffering=0)

    def note(self, marks: Marks) -> None:
        self.marks |= marks
        line = _line(marks)
        if self.file.write(line) < len(line):
            raise OSError(f"{self.path.name} was written only in part")
        if self.file.tell() > 2**20 + 1000 * len(self.marks):  # mostly lines that later ones outdate
            self._rewrite(self.marks)

    def forget(self, name: str) -> None:
        self._rewrite({other: mark for other, mark in self.marks.items() if other != name})

    def _rewrite(self, marks: Marks) -> None:
        self.file.close()
        try:
            write_atomically(self.path, _line(marks))
            self.marks = marks
        finally:
            self.file = self.path.open("ab", buffering=0)


class Store:
    def __init__(self, path: Path, salvage: bool = False) -> None:
        self.path = path
        self.damaged: dict[str, str] = {}  # why, by the stream's name
        self.write_error: str | None = None
        self.regressor: dict[str, str] = {}  # joins `made_with` along with the first regression stream
        self.needed_bytes = SPARE_BYTES  # to write before that error counts as over
        with ExitStack() as opened:
            try:
                self._open(opened, salvage)
            except (sqlite3.DatabaseError, InputError, Timeout) as error:
                code = getattr(error, "sqlite_errorcode", None)
                if isinstance(error, Timeout) or code == sqlite3.SQLITE_BUSY:
                    raise InputError(f"cannot open {path}: another server is using it") from None
                advice = "" if code is None else "; restore the folder from a backup, or use --salvage"
                raise InputError(f"cannot open {path}: {error}{advice}") from None
            self.close = opened.pop_all().close

    def _open(self, opened: ExitStack, salvage: bool) -> None:
        path = self.path
        # The system frees the lock however this process ends.
        opened.enter_context(FileLock(path.with_suffix(".lock"), 1, mode=0o600, thread_local=False))
        if not salvage and not (path.exists() and path.stat().st_size):  # SQLite would start it afresh
            raise InputError("it is missing or empty; restore the folder from a backup, or use --salvage")
        path.with_suffix(".ledger").touch(0o600)
        for file in path.parent.glob(f"{path.stem}.*"):
            file.chmod(0o600)
        self.ledger = Ledger(path.with_suffix(".ledger"))
        opened.callback(lambda: self.ledger.file.close())
        if salvage:
            database.salvage(path, {uid for uid, _ in self.ledger.marks.values()})
        self.db = database.connect(path)
        opened.callback(lambda: self.db.close())
        had_no_marks, version = not len(self), database.format_version(self.db)
        if version == 1:
            database.rebuild(path, partial(copy_format_1, self.db))
            self.db = database.connect(path)
        self.entries = Entries(self.db)
        self.made_with: dict[str, str] = dict(self.db.execute("SELECT * FROM made_with"))
        self._list_unnoted()
        if had_no_marks and len(self) and version > 1:  # not refused, since a power cut can empty it too
            logger.error("%s was lost, so commits that the store has dropped cannot show", self.ledger.path)

    def _list_unnoted(self) -> None:
        """Streams that the store has and the ledger lacks: a crash came between the two writes."""
        noted, found = {uid for uid, _ in self.ledger.marks.values()}, {}
        try:
            for (uid,) in self.db.execute("SELECT stream FROM profiles"):
                if uid not in noted:
                    try:
                        fields = self.entries.get("profiles", uid, 0)
                        found[fields["name"]] = uid, fields["logged"]
                    except Damage:
                        found[f"unknown-{uid}"] = uid, 0
        except sqlite3.DatabaseError:
            if not noted:  # with a ledger, the damage is traced to its streams
                raise
        self._note(found)

    def __len__(self) -> int:
        return len(self.ledger.marks)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ledger.marks)

    def __contains__(self, name: str) -> bool:
        return name in self.ledger.marks

    def find(self, name: str) -> Profile:
        if name in self.damaged:
            raise Damage(self.damaged[name])
        uid, acknowledged = self.ledger.marks[name]
        profile = Profile(**self.entries.get("profiles", uid, 0))
        if profile.logged < acknowledged:
            raise Damage(f"its last {acknowledged - profile.logged:,} predictions and labels are lost")
        return profile

    def create(self, name: str) -> Profile:
        profile = Profile(name, uid=secrets.randbits(63))
        self.entries.create(profile.uid)
        return profile

    def mark_damaged(self, name: str, cause: object) -> None:
        if name not in self.damaged:
            self.damaged[name] = str(cause)
            logger.error("The stream %r in %s is damaged: %s", name, self.path, cause)

    def mark_unwritable(self, cause: Exception) -> None:
        if not self.write_error:
            logger.error("%s cannot be written: %s", self.path, cause)
        self.write_error = str(cause)

    def commit(self, profiles: Sequence[Profile]) -> list[Profile]:
        """Put these streams' changes on disk, and return those for which that failed."""
        try:
            return self._commit(profiles) if profiles else []
        finally:
            self.entries.pending.clear()

    def _commit(self, profiles: Sequence[Profile]) -> list[Profile]:
        for profile in profiles:
            self.entries.put("profiles", profile.uid, 0, vars(profile))
        try:
            with transaction(self.db):
                self.entries.flush(profile.uid for profile in profiles)
                if any(profile.regresses for profile in profiles):
                    self.db.executemany(
                        "INSERT OR IGNORE INTO made_with VALUES (?, ?)", self.regressor.items()
                    )
        except WRITE_ERRORS as error:
            self.mark_unwritable(error)
            return list(profiles)
        except sqlite3.DatabaseError as error:
            if len(profiles) > 1:
                return [failed for profile in profiles for failed in self._commit([profile])]
            self.mark_damaged(profiles[0].name, f"it cannot be written ({error})")
            return list(profiles)
        self._note({profile.name: (profile.uid, profile.logged) for profile in profiles})
        return []

    def save_snapshot(self, profile: Profile, snapshot: bytes, logged: int) -> bool:
        try:
            with transaction(self.db):
                self.entries.write_snapshot(profile.uid, snapshot, logged)
            return True
        except WRITE_ERRORS as error:
            self.needed_bytes = max(SPARE_BYTES, len(snapshot))
            self.mark_unwritable(error)
        except sqlite3.DatabaseError as error:
            self.mark_damaged(profile.name, f"its snapshot cannot be written ({error})")
        return False

    def _note(self, marks: Marks) -> None:
        try:
            if marks:
                self.ledger.note(marks)
        except OSError as error:  # the commit stands
            self.mark_unwritable(error)

    def delete(self, name: str) -> None:
        """Unreadable when this returns; `sweep` frees the room."""
        if mark := self.ledger.marks.get(name):
            self.ledger.forget(name)  # first, or a crash would leave it ahead of the store
            try:
                with transaction(self.db):
                    self.entries.wipe(mark[0])
                    self.db.execute("DELETE FROM profiles WHERE stream = ?", mark[:1])
                    self.db.execute("REPLACE INTO trash VALUES (?)", mark[:1])
            except sqlite3.DatabaseError:
                self._note({name: mark})
                raise
        self.damaged.pop(name, None)
        self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the write-ahead log has old copies of the secret

    def sweep(self) -> bool:
        """Free some of the room that deleted streams take. False if there is nothing to do."""
        try:
            found = not self.write_error and self.db.execute("SELECT * FROM trash LIMIT 1").fetchone()
            if found and max(self._sweep_table(table, *found) for table in database.TABLES) < CHORE_ENTRIES:
                self.db.execute("DELETE FROM trash WHERE stream = ?", found)
                self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # in case a crash interrupted `delete`
        except sqlite3.DatabaseError as error:
            self.mark_unwritable(error)
            return False
        return bool(found)

    def _sweep_table(self, table: str, uid: int) -> int:
        oldest = f"SELECT number FROM {table} WHERE stream = ?1 ORDER BY number LIMIT {CHORE_ENTRIES}"
        try:
            query = f"DELETE FROM {table} WHERE stream = ?1 AND number IN ({oldest})"
            return self.db.execute(query, (uid,)).rowcount
        except WRITE_ERRORS:
            raise
        except sqlite3.DatabaseError:  # bad pages stay until a salvage, and nothing in them can be read
            return 0

    def check_all(self) -> Iterator[bool]:
        """Read every stream once, a piece at a time, so that damage shows before a request meets it."""
        for name, (uid, _) in list(self.ledger.marks.items()):
            try:
                checked = None  # rows
                while name in self and (profile := self.find(name)).uid == uid:
                    if checked is None:
                        for number in range(self.entries.read_snapshot(uid)[1], profile.logged):
                            self.entries.read("log", uid, number + 1)
                    start = max(checked or 0, profile.forgotten)
                    checked = min(start + CHORE_ENTRIES, profile.predicted)
                    for number in range(start, checked):
                        self.entries.read("rows", uid, number + 1)
                    yield True
                    if checked == profile.predicted:
                        break
            except Damage as damage:
                self.mark_damaged(name, damage)

    def check_room(self) -> None:
        """Notice a full disk before a request does, and notice when it has room again."""
        if shutil.disk_usage(self.path.parent).free < SPARE_BYTES:
            raise OSError("the disk is full")
        if self.write_error:
            with suppress(sqlite3.OperationalError):  # lets the write-ahead log start again
                self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            with transaction(self.db):
                self.db.execute("REPLACE INTO snapshots VALUES (-1, 0, zeroblob(?))", (self.needed_bytes,))
            self.db.execute("DELETE FROM snapshots WHERE stream = -1")
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self.write_error, self.needed_bytes = None, SPARE_BYTES
