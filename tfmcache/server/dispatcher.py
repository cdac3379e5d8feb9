"""Sends each operation to its stream's shard. What arrives while a shard is busy becomes its next batch."""

import asyncio
import logging
import zlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

from tfmcache.server.messages import Operation, Refusal, Result
from tfmcache.server.settings import MAX_BATCH, MAX_QUEUED, Settings
from tfmcache.server.shard import Shard

ShardCall = Callable[..., Awaitable[Any]]  # takes the name of a method of Shard, and its arguments
IDLE_CHECK_SECONDS = 1

logger = logging.getLogger("uvicorn.error")


def local_shards(settings: Settings) -> list[ShardCall]:
    """Shards in this process. They share one thread, which leaves the event loop free to read requests."""
    thread = ThreadPoolExecutor(1, "shard")

    def start(index: int) -> ShardCall:
        shard = thread.submit(Shard, settings, index).result()
        return lambda method, *args: asyncio.wrap_future(thread.submit(getattr(shard, method), *args))

    return [start(index) for index in range(settings.shards)]


class _Queue:
    def __init__(self, call: ShardCall) -> None:
        self.call = call
        self.waiting: deque[tuple[Operation, asyncio.Future[Result]]] = deque()
        self.arrived = asyncio.Event()

    async def work(self) -> None:
        while True:
            if not self.waiting:
                self.arrived.clear()
                with suppress(TimeoutError):  # an empty batch lets the shard unload idle streams
                    async with asyncio.timeout(IDLE_CHECK_SECONDS):
                        await self.arrived.wait()
            batch = [self.waiting.popleft() for _ in range(min(len(self.waiting), MAX_BATCH))]
            try:
                results = await self.call("run", [operation for operation, _ in batch])
            except Exception as error:
                logger.exception("A batch of %d operations failed", len(batch))
                refusal = error if isinstance(error, Refusal) else Refusal(500, "see the server's log")
                results = [refusal.result] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)


class Dispatcher:
    def __init__(self, shards: Sequence[ShardCall]) -> None:
        self.queues = [_Queue(call) for call in shards]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        workers = [asyncio.create_task(queue.work()) for queue in self.queues]
        yield
        for worker in workers:
            worker.cancel()
        await self.ask_all("close")

    async def submit(self, operations: Sequence[Operation]) -> list[Result]:
        # A checksum, because hash() differs between processes. The stored folders depend on this choice.
        queues = [self.queues[zlib.crc32(o.stream.encode()) % len(self.queues)] for o in operations]
        if any(len(queue.waiting) >= MAX_QUEUED for queue in queues):
            raise Refusal(429, f"{MAX_QUEUED:,} operations are already queued; send this again shortly")
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in operations]
        for queue, operation, future in zip(queues, operations, futures, strict=True):
            queue.waiting.append((operation, future))
            queue.arrived.set()
        return [await future for future in futures]

    async def ask_all(self, method: str, *args: Any) -> list[Any]:
        return await asyncio.gather(*(queue.call(method, *args) for queue in self.queues))
