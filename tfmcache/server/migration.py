"""Copies a store of format 1 into a new file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from pydantic_core import from_json

from tfmcache.errors import InputError
from tfmcache.server.entries import Entries, Event, KeptRow
from tfmcache.server.profile import Profile
from tfmcache.serving.pool import read_snapshot


def copy_format_1(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    """What cannot be read is left out, and its stream is then found to be damaged like any other."""
    entries = Entries(new)
    with closing(old):
        for setting, value in old.execute("SELECT * FROM made_with"):
            if setting == "checkpoint":
                setting, value = "fingerprint", value.removeprefix("<fingerprint ").removesuffix(">")
            new.execute("INSERT INTO made_with VALUES (?, ?)", (setting, value))
        for name, text in old.execute("SELECT * FROM streams"):
            try:
                fields = from_json(text)
                profile = Profile(uid=fields.pop("key"), **fields | {"name": name})
            except (ValueError, TypeError, KeyError):
                profile = Profile(name, uid=hash(name), learned=1)  # a label that its log does not hold
            profile.logged, profile.class_counts = profile.learned, [0] * len(profile.classes)
            entries.create(profile.uid)
            _copy_stream(old, entries, profile)
            entries.put("profiles", profile.uid, 0, vars(profile))
            _flush(entries)


def _flush(entries: Entries) -> None:
    entries.flush(entries.pending)
    entries.pending.clear()


def _copy_stream(old: sqlite3.Connection, entries: Entries, profile: Profile) -> None:
    uid = profile.uid

    def read(table: str, columns: str, order: str) -> Iterator[Any]:
        with suppress(sqlite3.DatabaseError):
            yield from old.execute(f"SELECT {columns} FROM {table} WHERE stream = ? ORDER BY {order}", (uid,))

    for number, features, label in read("log", "number, features, label", "number"):
        with suppress(ValueError, TypeError):
            entries.put("log", uid, number, Event(from_json(features), from_json(label)))
    if snapshot := b"".join(part for (part,) in read("snapshots", "content", "part")):
        with suppress(InputError):
            entries.write_snapshot(uid, snapshot, int(read_snapshot(snapshot).tensors["written"]))
    profile.forgotten = profile.predicted
    for number, features, label in read("rows", "number, features, label", "number"):
        profile.forgotten = min(profile.forgotten, number - 1)
        with suppress(ValueError, TypeError):
            row = KeptRow(features and from_json(features), label and from_json(label))
            entries.put("rows", uid, number, row)
        if number % 10_000 == 0:
            _flush(entries)
