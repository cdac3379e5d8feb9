"""A share of the streams: their store, their caches, and the upkeep between requests."""

import heapq
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from tfmcache.errors import InputError
from tfmcache.server.entries import Damage
from tfmcache.server.folder import open_pools
from tfmcache.server.messages import Delete, Operation, Refusal, Result
from tfmcache.server.residents import SHORT_LOG, Residents
from tfmcache.server.settings import SLICE_SECONDS, Settings
from tfmcache.server.store import WRITE_ERRORS, Store
from tfmcache.server.turns import Turns

# Chores take this long at a go. Under load they get a turn only so often.
CHORE_SECONDS, CHORE_PERIOD = 0.01, 0.2


@dataclass
class ShardReport:
    """How a shard is doing. It comes with every slice, so that /health and /metrics wait for none."""

    gauges: dict[str, int]
    counted: dict[str, float]  # sums of Hits and Coverage, in this slice
    damaged: list[str]  # the first hundred names
    write_error: str | None
    has_chores: bool


class Shard:
    """Use a shard from the thread that made it."""

    def __init__(self, settings: Settings, index: int = 0) -> None:
        self.store = Store(settings.shard_path(index), settings.salvage)
        try:
            self.residents = Residents(open_pools(settings, self.store), self.store, settings)
        except BaseException as error:
            self.store.close()
            if isinstance(error, sqlite3.Error):
                raise InputError(f"cannot open {self.store.path}: {error}") from None
            raise
        self.suspects: set[str] = set()
        self.checks = self.store.check_all()
        self._do_chores(seconds=2)  # so that all but a large store is checked before the first request

    def run(self, queues: Mapping[str, Sequence[Operation]]) -> tuple[dict[str, list[Result]], ShardReport]:
        """One slice of work. The results are those of each stream's first operations, and are on disk.

        A stream that had a turn has an entry, which is empty while its cache is being rebuilt.
        """
        results: dict[str, list[Result]] = {}
        others, start = {}, time.monotonic()
        for name, queue in queues.items():
            if not isinstance(queue[0], Delete):
                others[name] = list(takewhile(lambda operation: not isinstance(operation, Delete), queue))
            elif not results or time.monotonic() < start + SLICE_SECONDS:
                results[name] = [self._delete(name)]
        turns = Turns(self.residents, self.suspects)
        try:
            results |= turns.run(others)
        except BaseException:
            self.store.commit([])
            for name in turns.results:  # their caches may be ahead of the disk
                self.residents.drop(name)
            raise
        while self.residents.overfull:
            self.residents.evict_oldest()
        self.residents.save_due()
        if not queues or time.monotonic() > self.chores_at + CHORE_PERIOD:
            self._do_chores(CHORE_SECONDS)
        return results, self._report(turns.counted())

    def page(self, after: str, limit: int) -> list[Result]:
        return [self._describe(name) for name in heapq.nsmallest(limit, (n for n in self.store if n > after))]

    def close(self, deadline: float = math.inf) -> None:
        """Snapshots only spare the next start a replay, so the longest logs go first, until the deadline."""
        streams = self.residents.streams
        for name in sorted(streams, key=lambda name: -streams[name].entries):
            if streams[name].entries >= SHORT_LOG and time.time() < deadline:
                self.residents.save(name)
        self.store.close()

    def _describe(self, name: str) -> Result:
        try:
            return self.store.find(name).describe() | {"in_memory": name in self.residents.streams}
        except Damage as damage:
            self.store.mark_damaged(name, damage)
            return {"name": name, "damage": str(damage)}

    def _delete(self, name: str) -> Result:
        if name not in self.store and name not in self.store.damaged:
            return Refusal(404, f"no stream is named {name!r}").result
        self.residents.drop(name)
        self.suspects.discard(name)
        try:
            self.store.delete(name)
        except WRITE_ERRORS as error:
            self.store.mark_unwritable(error)
            return Refusal(503, f"the store cannot be written: {error}").result
        except sqlite3.DatabaseError as error:
            return Refusal(500, f"{error}: restart the server with --salvage, then delete the stream").result
        return {"status": 200, "deleted": name}

    def _do_chores(self, seconds: float) -> None:
        self.chores_at, self.has_chores = time.monotonic(), True
        try:
            self.store.check_room()
        except (sqlite3.Error, OSError) as error:
            self.store.mark_unwritable(error)
        while self.has_chores:
            self.has_chores = (
                self.residents.save_due()
                or self.residents.evict_idle()
                or next(self.checks, False)
                or self.store.sweep()
            )
            if time.monotonic() > self.chores_at + seconds:
                break
        self.chores_at = time.monotonic()

    def _report(self, counted: dict[str, float]) -> ShardReport:
        gauges = {
            "streams": len(self.store),
            "damaged_streams": len(self.store.damaged),
            "resident_streams": len(self.residents.streams),
            "resident_bytes": self.residents.size,
        }
        return ShardReport(
            gauges, counted, list(islice(self.store.damaged, 100)), self.store.write_error, self.has_chores
        )
