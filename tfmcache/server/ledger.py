"""How far each stream was acknowledged, kept outside SQLite.

SQLite takes a damaged write-ahead log for one that a crash cut short, and silently drops the commits in it.
The ledger is written after each commit and never synced, so it can be behind the store but not ahead of it.
"""

import zlib
from pathlib import Path

from pydantic_core import from_json, to_json

from tfmcache.atomic import write_atomically

Marks = dict[str, tuple[int, int]]  # by a stream's name: its uid, and the entries it has logged


def _line(marks: Marks) -> bytes:
    text = to_json(marks)
    return b"\n%08x%s" % (zlib.crc32(text), text)  # the break comes first, to end a line that was torn


class Ledger:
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
