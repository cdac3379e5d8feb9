"""Which streams are in memory. Any of them can leave at any time, because the store can rebuild it."""

import math
import time
from collections import OrderedDict
from dataclasses import dataclass

from pydantic_core import from_json

from tfmcache.errors import InputError
from tfmcache.server.entries import Damage, Event
from tfmcache.server.profile import Profile
from tfmcache.server.settings import Settings
from tfmcache.server.store import Store, logger
from tfmcache.serving.pool import PooledStream, StreamPool

# A snapshot falls due when the log has this many entries, and is this share of the cache's size. So what
# snapshots write for a row is a bounded multiple of the row's own size, however large the cache grows.
LONG_LOG, LOG_SHARE = 1024, 1 / 16
HUGE_LOG_BYTES = 32 * 2**20  # counts as long, in however few entries
MEASURE_EVERY = 32  # entries
SHORT_LOG = 32  # entries that are cheaper to replay than to replace by a snapshot


def is_long(entries: int, log_bytes: int, cache_bytes: int) -> bool:
    return (entries >= LONG_LOG or log_bytes >= HUGE_LOG_BYTES) and log_bytes >= LOG_SHARE * cache_bytes


@dataclass
class Resident:
    profile: Profile
    pool: StreamPool
    applied: int  # entries of its log that the cache has taken in; fewer than all while it is being rebuilt
    size: int = 0
    measured_bank: int = 0
    used_at: float = 0.0
    # Since the last snapshot:
    entries: int = 0
    labels: int = 0
    log_bytes: int = 0

    @property
    def stream(self) -> PooledStream:
        return self.pool[self.profile.name]

    def bank_bytes(self) -> int:
        return bank.stream_bytes if (bank := self.stream.cache.bank) else 0


class Residents:
    def __init__(self, pools: dict[str, StreamPool], store: Store, settings: Settings) -> None:
        self.pools, self.store, self.settings = pools, store, settings  # a pool for each task
        self.streams: OrderedDict[str, Resident] = OrderedDict()  # least recently used first
        self.due: dict[str, None] = {}  # for a snapshot, in order
        self.size, self.max_size = 0, settings.memory_mb * 2**20

    @property
    def overfull(self) -> bool:
        """One stream may be larger than the limit."""
        return self.size > self.max_size and len(self.streams) > 1

    def use(self, profile: Profile) -> Resident:
        """Have the stream in the pool, as of its snapshot at least."""
        name = profile.name
        if name not in self.streams:
            snapshot, applied = self.store.entries.read_snapshot(profile.uid)
            try:
                self.pools[profile.task].open(name, snapshot)
            except InputError as error:
                raise Damage(str(error)) from None
            self.streams[name] = Resident(profile, self.pools[profile.task], applied)
            self._measure(self.streams[name])
        self.streams.move_to_end(name)
        self.streams[name].used_at = time.monotonic()
        return self.streams[name]

    def next_logged(self, resident: Resident) -> tuple[Event, int]:
        """The first entry that the cache lacks, and its size."""
        content = self.store.entries.read("log", resident.profile.uid, resident.applied + 1)
        return Event(*from_json(content)), len(content)

    def account(self, resident: Resident, event: Event, size: int) -> None:
        """The cache has taken in this entry of the log."""
        resident.applied += 1
        resident.entries += 1
        resident.labels += event.label is not None
        resident.log_bytes += size
        # A new bank is a leap in size. Other growth is slow, and slow to add up.
        if resident.applied % MEASURE_EVERY == 0 or resident.bank_bytes() != resident.measured_bank:
            self._measure(resident)
        asked = resident.labels >= (self.settings.snapshot_every or math.inf)
        if asked or is_long(resident.entries, resident.log_bytes, resident.size):
            self.due[resident.profile.name] = None

    def save_due(self) -> bool:
        """One snapshot, since streams in lockstep would stall the shard. False if none is due."""
        if name := next(iter(self.due), None):
            self.save(name)
        return bool(name)

    def evict_idle(self) -> bool:
        """False if no stream is idle."""
        oldest = next(iter(self.streams.values()), None)
        if idle := oldest and oldest.used_at <= time.monotonic() - self.settings.idle_seconds:
            self.evict_oldest()
        return bool(idle)

    def evict_oldest(self) -> None:
        name = next(iter(self.streams))
        if self.streams[name].entries >= SHORT_LOG:
            self.save(name)
        self.drop(name)

    def save(self, name: str) -> None:
        """If this fails, the log still holds everything."""
        resident = self.streams[name]
        self.due.pop(name, None)
        if self.store.write_error or name in self.store.damaged:
            return
        try:
            snapshot = resident.pool.snapshot(name)
        except Exception:  # it must not fail the other streams' requests
            logger.exception("The stream %r has no new snapshot", name)
            return
        if self.store.save_snapshot(resident.profile, snapshot, resident.applied):
            resident.entries = resident.labels = resident.log_bytes = 0

    def drop(self, name: str) -> None:
        if resident := self.streams.pop(name, None):
            self.size -= resident.size
            self.due.pop(name, None)
            resident.pool.close(name)

    def _measure(self, resident: Resident) -> None:
        size, resident.measured_bank = resident.pool.nbytes(resident.profile.name), resident.bank_bytes()
        self.size, resident.size = self.size + size - resident.size, size
