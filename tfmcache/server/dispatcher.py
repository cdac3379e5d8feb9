"""Sends each operation to its stream's shard. What arrives while a shard is busy becomes its next slice."""

import asyncio
import time
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from tfmcache.server.messages import Operation, Refusal, Result
from tfmcache.server.settings import CLOSE_SECONDS, MAX_BATCH, MAX_QUEUED, Settings
from tfmcache.server.shard import Shard, ShardReport
from tfmcache.server.store import logger

ShardCall = Callable[..., Awaitable[Any]]  # takes the name of a method of Shard, and its arguments
IDLE_SECONDS, CHORE_PAUSE_SECONDS = 0.5, 0.02  # between empty slices, in which a shard does its chores
SILENT_SECONDS = 60  # a shard that takes longer over a slice is not healthy
DEPTH = 128  # of one stream's operations, offered for a slice


def local_shards(settings: Settings) -> list[ShardCall]:
    """Shards in this process. They share one thread, which leaves the event loop free to read requests."""
    thread = ThreadPoolExecutor(1, "shard")

    def start(index: int) -> ShardCall:
        shard = thread.submit(Shard, settings, index).result()
        return lambda method, *args: asyncio.wrap_future(thread.submit(getattr(shard, method), *args))

    return [start(index) for index in range(settings.shards)]


class _Queued(NamedTuple):
    operation: Operation
    future: asyncio.Future[Result]
    request_size: int


Lane = dict[str, deque[_Queued]]  # by stream


class ShardQueue:
    """A stream that one slice does not finish moves to the slow lane. The lanes get slices by turns."""

    report: ShardReport

    def __init__(self, call: ShardCall) -> None:
        self.call = call
        self.fast: Lane = {}
        self.slow: Lane = {}
        self.length = 0
        self.arrived = asyncio.Event()
        self.counted: Counter[str] = Counter()
        self.failure: str | None = None
        self.answered_at = time.monotonic()

    def add(self, queued: _Queued) -> None:
        name = queued.operation.stream
        (self.slow if name in self.slow else self.fast).setdefault(name, deque()).append(queued)
        self.length += 1
        self.arrived.set()

    def problem(self) -> str | None:
        if time.monotonic() > self.answered_at + SILENT_SECONDS:
            return f"it has not answered for {SILENT_SECONDS} seconds"
        if self.report.write_error:
            return f"its store cannot be written: {self.report.write_error}"
        damaged = self.report.gauges["damaged_streams"]
        return self.failure or (f"{damaged:,} of its streams are damaged" if damaged else None)

    async def wake(self) -> None:
        while True:
            await asyncio.sleep(CHORE_PAUSE_SECONDS if self.report.has_chores else IDLE_SECONDS)
            self.arrived.set()

    async def work(self) -> None:
        while True:
            if not self.length:
                self.arrived.clear()
                await self.arrived.wait()
            if self.fast or not self.slow:
                names = sorted(self.fast, key=lambda name: self.fast[name][0].request_size)
                await self.run_slice(self.fast, names)
            if self.slow:
                await self.run_slice(self.slow, list(islice(self.slow, MAX_BATCH)))

    async def run_slice(self, lane: Lane, names: list[str]) -> None:
        depth = min(DEPTH, 1 + MAX_BATCH // (len(names) or 1))
        offered = {name: [queued.operation for queued in islice(lane[name], depth)] for name in names}
        try:
            results, self.report = await self.call("run", offered)
            self.counted.update(self.report.counted)
            self.failure = None
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else Refusal(500, "see the server's log")
            if offered or not self.failure:
                logger.exception("A shard failed")
            self.failure = refusal.result["detail"]
            results = {name: [refusal.result] * len(operations) for name, operations in offered.items()}
        self.answered_at = time.monotonic()

        for name, answers in results.items():
            queue = lane[name]
            for result in answers:
                if not (future := queue.popleft().future).cancelled():
                    future.set_result(result)
            self.length -= len(answers)
            if not queue:
                del lane[name]
            elif lane is self.slow or len(answers) < len(offered[name]):
                self.slow[name] = lane.pop(name)  # to the back
        if lane is self.fast:
            self.slow |= {name: lane.pop(name) for name in names if name not in results}


class Dispatcher:
    def __init__(self, shards: Sequence[ShardCall]) -> None:
        self.queues = [ShardQueue(call) for call in shards]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for queue, (_, report) in zip(self.queues, await self.ask_all("run", {}), strict=True):
            queue.report, queue.answered_at = report, time.monotonic()
        tasks = [asyncio.create_task(loop()) for queue in self.queues for loop in (queue.work, queue.wake)]
        yield
        for task in tasks:
            task.cancel()
        try:
            await asyncio.wait_for(self.ask_all("close", time.time() + CLOSE_SECONDS), CLOSE_SECONDS + 5)
        except (TimeoutError, Refusal):
            logger.warning("A shard did not close in time; the next start will replay its logs")

    def submit(self, operations: Sequence[Operation]) -> list[asyncio.Future[Result]]:
        # A checksum, because hash() differs between processes. The stored folders depend on this choice.
        queues = [self.queues[zlib.crc32(o.stream.encode()) % len(self.queues)] for o in operations]
        if max(map(attrgetter("length"), queues), default=0) >= MAX_QUEUED:
            raise Refusal(429, f"{MAX_QUEUED:,} operations are already queued; send this again shortly")
        futures: list[asyncio.Future[Result]] = []
        for index, queue in enumerate(queues):
            futures.append(asyncio.Future())
            queue.add(_Queued(operations[index], futures[-1], len(queues)))
        return futures

    async def ask_all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(queue.call(method, *args) for queue in self.queues))
