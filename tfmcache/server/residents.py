"""Which streams are in memory. Any of them can leave at any time, because the store can rebuild it."""

import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache

from tfmcache.errors import InputError
from tfmcache.limits import MAX_COLUMNS
from tfmcache.server.messages import Refusal
from tfmcache.server.settings import Settings
from tfmcache.server.store import Record, Store
from tfmcache.serving.pool import StreamPool
from tfmcache.serving.setup import Setup


@lru_cache(maxsize=1024)
def cache_bytes(setup: Setup, columns: int, classes: int) -> int:
    fields = setup.layout(setup.shape(min(columns, MAX_COLUMNS), classes)).values()
    return sum(math.prod(f.lead) * f.rows * f.width * f.dtype.itemsize for f in fields)


@dataclass
class _Resident:
    used_at: float = 0.0
    size: int = 0
    logged: int = 0  # rows learned since the last snapshot


class Residents:
    def __init__(self, pool: StreamPool, store: Store, settings: Settings) -> None:
        self.pool, self.store, self.settings = pool, store, settings
        self.streams: OrderedDict[int, _Resident] = OrderedDict()  # by key, least recently used first
        self.due: dict[int, None] = {}  # for a snapshot, in order
        self.size, self.max_size = 0, settings.memory_mb * 2**20

    def use(self, record: Record, learned: int = 0) -> None:
        """Have the stream in the pool, and account for the rows it has just learned."""
        if record.key not in self.streams:
            self._load(record)
        self.streams.move_to_end(record.key)
        resident = self.streams[record.key]
        size = cache_bytes(self.pool.setup, record.columns, len(record.classes))
        self.size += size - resident.size
        resident.used_at, resident.size = time.monotonic(), size
        resident.logged += learned
        if resident.logged >= self.settings.snapshot_every:
            self.due[record.key] = None

    def evict(self) -> None:
        """Unload the idle streams, then the least recently used until the rest fit. One may be oversized."""
        idle_before = time.monotonic() - self.settings.idle_seconds
        while self.streams:
            key, oldest = next(iter(self.streams.items()))
            if oldest.used_at > idle_before and (self.size <= self.max_size or len(self.streams) == 1):
                break
            self.save(key)
            self.drop(key)

    def save_due(self, operations: int) -> None:
        """Only a few at a time, yet faster than they fall due: streams in lockstep would stall the shard."""
        for key in list(self.due)[: 1 + 2 * operations // self.settings.snapshot_every]:
            self.save(key)

    def save(self, key: int) -> None:
        if self.streams[key].logged:
            self.store.write_snapshot(key, self.pool.snapshot(key))
            self.streams[key].logged = 0
            self.due.pop(key, None)

    def drop(self, key: int) -> None:
        if resident := self.streams.pop(key, None):
            self.size -= resident.size
            self.due.pop(key, None)
            self.pool.close(key)

    def _load(self, record: Record) -> None:
        try:
            self.pool.open(record.key, self.store.read_snapshot(record.key))
        except InputError as error:
            raise Refusal(500, f"the stream {record.name!r} cannot be loaded: {error}") from None
        resident = self.streams[record.key] = _Resident()
        for features, label in self.store.read_log(record.key):
            self.pool.learn([record.key], [features], [label])
            resident.logged += 1
