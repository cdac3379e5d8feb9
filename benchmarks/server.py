"""Measures `tfmcache serve` through real processes on loopback. docs/server.md gives the method."""

import asyncio
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from tfmcache.cli import Parser, run_command
from tfmcache.server.entries import Event
from tfmcache.server.folder import prepare_folder
from tfmcache.server.residents import is_long
from tfmcache.server.settings import MAX_BATCH, Settings
from tfmcache.server.shard import Shard
from tfmcache.serving.pool import StreamPool
from tfmcache.tracking import describe_hardware

COLUMNS = [f"x{index}" for index in range(10)]
TOKEN = secrets.token_urlsafe()
Figures = dict[str, Any]
Rows = list[tuple[dict[str, float], int]]


def draw(seed: int, rows: int) -> Rows:
    """Each seed has a linear rule of its own. Both classes come first, so that streams share a shape."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(COLUMNS))).round(4)
    y = [0, 1, *(x @ rng.normal(size=len(COLUMNS)) > 0)[2:]]
    return [(dict(zip(COLUMNS, row, strict=True)), int(y[i])) for i, row in enumerate(x.tolist())]


def operation(op: str, stream: int, **fields: Any) -> Figures:
    return {"op": op, "stream": str(stream), **fields}


class Client:
    """One keep-alive connection. An HTTP library would spend more CPU on a request than the server does."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.seconds: list[float] = []

    async def call(self, path: str, content: Any = None) -> Any:
        method, body = ("GET", "") if content is None else ("POST", json.dumps(content))
        head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
        start = time.perf_counter()
        self.writer.write(f"{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        header = await self.reader.readuntil(b"\r\n\r\n")
        length = int(header.split(b"content-length:")[1].split()[0])
        answer = json.loads(await self.reader.readexactly(length))
        self.seconds.append(time.perf_counter() - start)
        if header.split()[1] != b"200" or answer.get("failed"):
            raise RuntimeError(f"{path} was refused: {answer}")
        return answer

    async def batch(self, operations: list[Figures]) -> list[Figures]:
        parts = (operations[start : start + MAX_BATCH] for start in range(0, len(operations), MAX_BATCH))
        return [
            result
            for part in parts
            for result in (await self.call("/batch", {"operations": part}))["results"]
        ]

    async def send(self, op: str, stream: int, **fields: Any) -> Figures:
        return await self.call(f"/{op}", operation(op, stream, **fields))

    async def singles(self, data: dict[int, Rows]) -> list[Any]:
        """Two requests for each row. Returns the probabilities, by step and stream."""
        answers: list[Any] = []
        for step in zip(*data.values(), strict=True):
            answers.append([])
            for stream, (x, y) in zip(data, step, strict=True):
                answer = await self.send("predict", stream, features=x)
                await self.send("label", stream, id=answer["id"], label=y)
                answers[-1].append(answer["probabilities"])
        return answers

    async def batches(self, data: dict[int, Rows], labelled: bool = True) -> list[Any]:
        """One request holds, for each stream, the last row's label and the next row."""
        answers, labels = [], list[Figures]()
        for step in zip(*data.values(), strict=True):
            rows = [operation("predict", s, features=x) for s, (x, _) in zip(data, step, strict=True)]
            results = (await self.batch(labels + rows))[-len(rows) :]
            triples = zip(data, step, results, strict=True)
            labels = [operation("label", s, id=r["id"], label=y) for s, (_, y), r in triples if labelled]
            answers.append([result["probabilities"] for result in results])
        await self.batch(labels)
        return answers


@asynccontextmanager
async def server(folder: str, clients: int) -> AsyncIterator[tuple[psutil.Process, list[Client]]]:
    """Ends with SIGKILL."""
    command = [sys.executable, "-m", "tfmcache.cli", "serve", "--data", folder, "--port=0", "--device=cpu"]
    env = os.environ | {"TFMCACHE_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stdout
            port = int(process.stdout.readline().rpartition(":")[2])
            connected = [Client(*await asyncio.open_connection("127.0.0.1", port)) for _ in range(clients)]
            yield psutil.Process(process.pid), connected
        finally:
            process.kill()


def room(process: psutil.Process, folder: str) -> Figures:
    disk = sum(file.stat().st_size for file in Path(folder).iterdir())
    return {"rss_mb": process.memory_info().rss >> 20, "disk_mb": disk >> 20}


def plant(folder: str, streams: int, history: int, rows: int) -> bytes:
    """Stores streams that are all in the state returned, since young ones refresh more often.

    Some reach it through a long log, so that snapshots fall due at their usual rate in the next `rows`.
    """
    shard, pool = Shard(prepare_folder(Settings(Path(folder), device="cpu"))), StreamPool(device="cpu")
    pool.open(0)
    pool.learn_many(0, *zip(*draw(0, history), strict=True))
    entry_bytes = len(json.dumps(draw(0, 2)[0], separators=(",", ":"))) + 30  # with its seal
    period = next(n for n in count() if is_long(n, n * entry_bytes, pool.nbytes(0)))
    before, log = pool.snapshot(0), draw(1, max(2, period - rows))
    pool.learn([0] * len(log), *zip(*log, strict=True))
    after = pool.snapshot(0)
    for stream in range(streams):
        profile, has_log = shard.store.create(str(stream)), stream % max(1, period // (2 * rows)) == 0
        profile.learned, profile.columns, profile.logged = (
            history + len(log),
            len(COLUMNS),
            len(log) * has_log,
        )
        profile.classes, profile.class_counts = [0, 1], [0, 0]
        for number in range(profile.logged):
            shard.store.entries.put("log", profile.uid, number + 1, Event(*log[number]))
        shard.store.commit([profile])
        shard.store.save_snapshot(profile, before if has_log else after, 0)
    shard.close()
    return after


def pooled(snapshot: bytes, data: dict[int, Rows]) -> tuple[list[Any], float, float]:
    """The answers of a pool that steps these streams together, and its wall and CPU seconds."""
    pool, names, answers = StreamPool(device="cpu"), list(data), []
    for name in names:
        pool.open(name, snapshot)
    start, cpu = time.perf_counter(), time.process_time()
    for step in zip(*data.values(), strict=True):
        xs, ys = zip(*step, strict=True)
        answers.append([list(answer.values()) for answer in pool.predict(names, xs, [0] * len(xs))])
        pool.learn(names, xs, ys)
    return answers, time.perf_counter() - start, time.process_time() - cpu


async def load(
    folder: str, clients: int = 64, streams: int = 256, history: int = 5000, rows: int = 128
) -> Figures:
    """The same rows through both forms of request, through the pool, and through each stream alone."""
    data, figures = {s: draw(s, rows) for s in range(streams)}, Figures()
    shares = [{s: data[s] for s in range(first, streams, clients)} for first in range(clients)]
    for form in ("singles", "batches"):
        snapshot = plant(f"{folder}/{form}", streams, history, rows)
        if not figures:
            alone = np.hstack([pooled(snapshot, {s: data[s]})[0] for share in shares for s in share])
            pooled(snapshot, {s: data[s][:2] for s in data})  # traces the graphs, for the server too
        _, pool_seconds, pool_cpu = pooled(snapshot, data)
        async with server(f"{folder}/{form}", clients + 1) as (process, (loader, *users)):
            await loader.batch([operation("predict", s, features={}, keep=False) for s in data])
            start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
            served = np.hstack(await asyncio.gather(*map(getattr(Client, form), users, shares)))
            seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu
        figures[form] = {
            "rows_per_second": streams * rows / seconds,
            "share_of_pool": pool_seconds / seconds,
            "share_by_cpu_time": pool_cpu / cpu,
            "p50_p99_ms": list(1000 * np.percentile([s for user in users for s in user.seconds], [50, 99])),
            "largest_difference_from_alone": np.abs(served - alone).max(),
        }
    return figures


async def kills(folder: str, times: int = 20, streams: int = 16, longest_seconds: float = 8) -> Figures:
    data, rng, lost = [draw(s, 1000) for s in range(streams)], random.Random(0), 0
    told: list[list[Figures]] = [[] for _ in data]  # each stream's answered predictions
    acknowledged, started = [0] * streams, asyncio.Event()  # labels; one more may be on its way

    def label(s: int, row: int) -> Figures:
        return operation("label", s, id=told[s][row]["id"], label=data[s][row % 1000][1])

    async def advance(s: int, client: Client, rows: int) -> None:
        """After a kill this repeats the request that got no answer."""
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            for row in range(acknowledged[s], acknowledged[s] + rows):
                if len(told[s]) == row:
                    told[s].append(await client.send("predict", s, features=data[s][row % 1000][0]))
                await client.call("/label", label(s, row))
                acknowledged[s] += 1
                started.set()

    for life in range(times + 1):
        async with server(folder, streams) as (process, clients):
            # A label that the server forgot would be applied again.
            repeats = [label(s, row) for s in range(streams) for row in range(acknowledged[s])]
            lost += sum(result["applied"] for result in await clients[0].batch(repeats))
            started.clear()
            tasks = asyncio.gather(
                *(advance(s, c, 10**9 if life < times else 1) for s, c in enumerate(clients))
            )
            if life < times:
                await started.wait()
                await asyncio.sleep(rng.uniform(0.1, 1) * longest_seconds)
                process.kill()
            await tasks
            if life == times:
                queries = [operation("predict", s, features=data[0][0][0], gap=0) for s in range(streams)]
                served = [result["probabilities"] for result in await clients[0].batch(queries)]
                learned = sum(stream["learned"] for stream in (await clients[0].call("/streams"))["streams"])

    pool = StreamPool(device="cpu")
    for s in range(streams):
        pool.open(s)
        for row, answer in enumerate(told[s]):
            x, y = data[s][row % 1000]
            for gap in range(answer["gap"] + 1):  # a kill that took an answer left a spare row
                pool.predict([s], [x], [gap])
            pool.learn([s], [x], [y])
    unkilled = [list(pool.predict([s], [data[0][0][0]], [0])[0].values()) for s in range(streams)]
    ids = [answer["id"] for answers in told for answer in answers]
    return {
        "labels": {"acknowledged": sum(acknowledged), "learned": learned, "lost": lost},
        "ids_reused": len(ids) - len(set(ids)),
        "largest_difference_from_unkilled": np.abs(np.subtract(served, unkilled)).max(),
    }


async def memory(folder: str, rows: int = 1_000_000, streams: int = 8) -> Figures:
    """By tenths: a run in which every row gets its label, then as long a run in which none does."""
    figures: Figures = {"labelled": [], "never_labelled": []}
    async with server(folder, 1) as (process, (client,)):
        for run in 10 * ["labelled"] + 10 * ["never_labelled"]:
            data = {s: draw(s, rows // streams // 10) for s in range(streams)}
            await client.batches(data, labelled=run == "labelled")
            figures[run].append(room(process, folder))
    return figures


async def many_streams(folder: str, streams: int = 10_000) -> Figures:
    """Ten labelled rows each, then a clean stop."""
    async with server(folder, 1) as (process, (client,)):
        for start in range(0, streams, 200):
            await client.batches({s: draw(s, 10) for s in range(start, min(start + 200, streams))})
        figures, stopping = room(process, folder), time.perf_counter()
        process.terminate()
        process.wait(120)
        return figures | {"stop_seconds": time.perf_counter() - stopping}


async def heavy(folder: str, rows: int = 500, columns: int = 1000) -> Figures:
    """How long another stream and /health wait beside one wide batch, and beside its replay after a kill."""
    values, figures = np.random.default_rng(0).normal(size=(rows, columns)).round(4).tolist(), {}
    wide = [operation("learn", 1, features=dict(enumerate(row)), label=row[0] > 0) for row in values]
    query = operation("predict", 0, features=draw(0, 1)[0][0], keep=False)

    async def longest_wait(client: Client, *request: Any) -> float:
        client.seconds.clear()
        while not client.seconds or not work.done():
            await client.call(*request)
            await asyncio.sleep(0.02)
        return max(client.seconds)

    for run, operations in {"batch": wide, "replay": wide[:1]}.items():
        async with server(folder, 3) as (_, (sender, other, watcher)):
            await other.batches({0: draw(0, 200)})  # until its graphs are traced
            work = asyncio.create_task(sender.batch(operations))
            waits = await asyncio.gather(
                longest_wait(other, "/predict", query), longest_wait(watcher, "/health")
            )
            await work
            figures[run] = {
                "seconds": sender.seconds[0],
                "longest_other": waits[0],
                "longest_health": waits[1],
            }
    return figures


PARTS: dict[str, tuple[Any, tuple[int, ...]]] = {  # each with its toy sizes
    "load": (load, (2, 4, 32, 8)),
    "kills": (kills, (1, 4, 1)),
    "memory": (memory, (160,)),
    "streams": (many_streams, (10,)),
    "heavy": (heavy, (8, 20)),
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("runs/server.json"))
    options = parser.parse_args(arguments)
    report = {"hardware": describe_hardware(StreamPool(device="cpu").setup.device), "toy": options.toy}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        measure, toy_sizes = PARTS[name]
        with tempfile.TemporaryDirectory() as folder:
            report[name] = uvloop.run(measure(folder, *toy_sizes * options.toy))
        print(json.dumps({name: report[name]}, indent=2), flush=True)
        options.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(run_command(main))
