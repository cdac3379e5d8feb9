"""Measures `tfmcache serve` through real processes on loopback. docs/server.md gives the method."""

import argparse
import asyncio
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from tfmcache.server.entries import Event
from tfmcache.server.folder import prepare_folder
from tfmcache.server.residents import is_long
from tfmcache.server.settings import MAX_BATCH, Settings
from tfmcache.server.shard import Shard
from tfmcache.serving.bank import FIRST_EAGER_ROWS
from tfmcache.serving.onnx_runtime import TILE
from tfmcache.serving.pool import StreamPool
from tfmcache.tracking import describe_hardware

COLUMNS = [f"x{index}" for index in range(10)]
TOKEN = secrets.token_urlsafe()
Figures = dict[str, Any]
LabelledRow = tuple[dict[str, float], int]


def draw(seed: int, rows: int) -> list[LabelledRow]:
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
        answer = json.loads(
            await self.reader.readexactly(int(header.split(b"content-length:")[1].split()[0]))
        )
        self.seconds.append(time.perf_counter() - start)
        if header.split()[1] != b"200" or answer.get("failed"):
            raise RuntimeError(f"{path} was refused: {answer}")
        return answer

    async def batch(self, operations: list[Figures]) -> list[Figures]:
        results = []
        for start in range(0, len(operations), MAX_BATCH):
            answer = await self.call("/batch", {"operations": operations[start : start + MAX_BATCH]})
            results += answer["results"]
        return results


async def connect(port: int, clients: int) -> list[Client]:
    return [Client(*await asyncio.open_connection("127.0.0.1", port)) for _ in range(clients)]


@contextmanager
def server(folder: str, **options: int | None) -> Iterator[tuple[psutil.Process, int]]:
    """Yields the process and its port, and ends it with SIGKILL."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]
    command = [sys.executable, "-m", "tfmcache.cli", "serve", "--data", folder, "--port=0", "--device=cpu"]
    env = os.environ | {"TFMCACHE_TOKEN": TOKEN}
    with subprocess.Popen(command + flags, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            assert process.stdout
            yield psutil.Process(process.pid), int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.kill()


def megabytes(folder: str) -> float:
    return round(sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20, 1)


def warm_pool(budget: int | None) -> StreamPool:
    """Traces the graphs to the disk cache, so that no server spends measured time on that."""
    pool = StreamPool(budget=budget, device="cpu")
    names = range(TILE + 1)
    for name in names:
        pool.open(name)
    for x, y in draw(0, FIRST_EAGER_ROWS + 1):
        pool.learn(names, [x] * len(names), [y] * len(names))
    for name in names:
        pool.close(name)
    return pool


async def singles(client: Client, data: dict[int, list[LabelledRow]]) -> dict[int, list[list[float]]]:
    """Two requests for each row."""
    answers: dict[int, list[list[float]]] = {stream: [] for stream in data}
    for examples in zip(*data.values(), strict=True):
        for stream, (x, y) in zip(data, examples, strict=True):
            answer = await client.call("/predict", operation("predict", stream, features=x))
            await client.call("/label", operation("label", stream, id=answer["id"], label=y))
            answers[stream].append(answer["probabilities"])
    return answers


async def batches(client: Client, data: dict[int, list[LabelledRow]]) -> dict[int, list[list[float]]]:
    """One request holds, for each of the client's streams, the last row's label and the next row."""
    answers: dict[int, list[list[float]]] = {stream: [] for stream in data}
    labels: list[Figures] = []
    for examples in zip(*data.values(), strict=True):
        rows = [operation("predict", s, features=x) for s, (x, _) in zip(data, examples, strict=True)]
        results, labels = (await client.batch(labels + rows))[-len(rows) :], []
        for stream, (_, y), result in zip(data, examples, results, strict=True):
            labels.append(operation("label", stream, id=result["id"], label=y))
            answers[stream].append(result["probabilities"])
    await client.batch(labels)
    return answers


class History:
    """A grown cache that all streams start from: young streams refresh often, which would slow the pool."""

    def __init__(self, pool: StreamPool, rows: int, timed_rows: int) -> None:
        self.budget, self.rows = pool.setup.budget, rows
        pool.open("history")
        pool.learn(["history"] * rows, *zip(*draw(0, rows), strict=True))
        first = pool.snapshot("history")
        entry_bytes = len(json.dumps(draw(0, 2)[0], separators=(",", ":"))) + 30  # with its seal
        period = next(n for n in count() if is_long(n, n * entry_bytes, pool.nbytes("history")))
        self.every, self.log = max(1, period // (2 * timed_rows)), draw(1, max(2, period - timed_rows))
        pool.learn(["history"] * len(self.log), *zip(*self.log, strict=True))
        self.snapshots = first, pool.snapshot("history")
        pool.close("history")

    def plant(self, folder: str, streams: range) -> None:
        """Some streams get a long log, so that snapshots fall due at their usual rate in the timed rows."""
        shard = Shard(prepare_folder(Settings(Path(folder), budget=self.budget, device="cpu")))
        store = shard.store
        for stream in streams:
            profile, has_log = store.create(str(stream)), stream % self.every == 0
            profile.learned, profile.columns = self.rows + len(self.log), len(COLUMNS)
            profile.classes, profile.class_counts = [0, 1], [0, 0]
            for x, y in self.log if has_log else ():
                profile.logged += 1
                store.entries.put("log", profile.uid, profile.logged, Event(x, y))
            store.commit([profile])
            store.save_snapshot(profile, self.snapshots[not has_log], 0)
        shard.close()


async def measure_load(args: argparse.Namespace) -> Figures:
    """The same rows through the pool, through each stream alone, and through both forms of request."""
    streams, rows = range(args.streams), args.streams * args.rows
    data = [draw(stream, args.rows) for stream in streams]
    pool = warm_pool(args.budget)
    history = History(pool, args.history, args.rows)
    for stream in streams:
        pool.open(stream, history.snapshots[-1])
    start, cpu = time.perf_counter(), time.process_time()
    for examples in zip(*data, strict=True):
        xs, ys = zip(*examples, strict=True)
        pool.predict(streams, xs, [0] * len(xs))
        pool.learn(streams, xs, ys)
    pool_rate, cpu = rows / (time.perf_counter() - start), time.process_time() - cpu

    alone, seconds = np.zeros((args.streams, args.rows, 2)), 0.0
    for stream in reversed(streams):
        pool.close(stream)
    for stream in streams:
        pool.open(stream, history.snapshots[-1])
        start = time.perf_counter()
        for step, (x, y) in enumerate(data[stream]):
            alone[stream, step] = list(pool.predict([stream], [x], [0])[0].values())
            pool.learn([stream], [x], [y])
        seconds += time.perf_counter() - start
        pool.close(stream)
    figures: Figures = {
        "budget": pool.setup.budget,
        "pool": {"rows_per_second": pool_rate, "cpu_ms_per_row": 1000 * cpu / rows},
        "alone": {"rows_per_second": rows / seconds},
    }

    for form in (singles, batches):
        with tempfile.TemporaryDirectory() as folder:
            history.plant(folder, streams)
            with server(folder, budget=args.budget) as (process, port):
                loader, *clients = await connect(port, args.clients + 1)
                await loader.batch([operation("predict", s, features={}, keep=False) for s in streams])
                shares = [{s: data[s] for s in streams[i :: len(clients)]} for i in range(len(clients))]
                start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
                answers = await asyncio.gather(*map(form, clients, shares))
                rate, cpu = rows / (time.perf_counter() - start), sum(process.cpu_times()[:2]) - cpu
        by_stream = {stream: answer for share in answers for stream, answer in share.items()}
        served = np.array([by_stream[stream] for stream in streams])
        p50, p99 = np.percentile([s for client in clients for s in client.seconds], [50, 99]) * 1000
        figures[form.__name__] = {
            "rows_per_second": rate,
            "share_of_pool": rate / pool_rate,
            "server_cpu_ms_per_row": 1000 * cpu / rows,
            "p50_ms": p50,
            "p99_ms": p99,
            "largest_difference_from_alone": np.abs(served - alone).max(),
            "changed_predictions": int((served.argmax(-1) != alone.argmax(-1)).sum()),
        }
    return figures


class Witness:
    """What one stream's client was told, across kills."""

    def __init__(self, stream: int) -> None:
        self.stream, self.examples = stream, draw(stream, 1000)
        self.ids: list[str] = []
        self.gaps: list[int] = []  # above 0 where a kill took a prediction's answer, and left a spare row
        self.acknowledged = 0  # labels; one more may be on its way

    def example(self, index: int) -> LabelledRow:
        return self.examples[index % len(self.examples)]

    def label(self, index: int) -> Figures:
        return operation("label", self.stream, id=self.ids[index], label=self.example(index)[1])

    async def advance(self, client: Client) -> None:
        """After a kill this repeats the request that got no answer."""
        if len(self.ids) == self.acknowledged:
            row = operation("predict", self.stream, features=self.example(self.acknowledged)[0])
            answer = await client.call("/predict", row)
            self.ids.append(answer["id"])
            self.gaps.append(answer["gap"])
        await client.call("/label", self.label(self.acknowledged))
        self.acknowledged += 1


async def measure_kills(args: argparse.Namespace) -> Figures:
    pool, rng = warm_pool(args.budget), random.Random(0)
    witnesses = [Witness(stream) for stream in range(args.kill_streams)]
    lost = 0

    async def load(client: Client, witness: Witness, started: asyncio.Event) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                await witness.advance(client)
                started.set()

    with tempfile.TemporaryDirectory() as folder:
        for life in range(args.kills + 1):
            with server(folder, budget=args.budget) as (process, port):
                clients = await connect(port, args.kill_streams)
                # A label that the server forgot would be applied again.
                repeats = [witness.label(i) for witness in witnesses for i in range(witness.acknowledged)]
                lost += sum(result["applied"] for result in await clients[0].batch(repeats))
                if life < args.kills:
                    started = asyncio.Event()
                    tasks = asyncio.gather(*map(load, clients, witnesses, [started] * len(clients)))
                    await started.wait()
                    await asyncio.sleep(rng.uniform(0.1, 1) * args.kill_within)
                    process.kill()
                    await tasks
                    continue
                await asyncio.gather(*map(Witness.advance, witnesses, clients))
                probe = draw(args.kill_streams, 1)[0][0]
                queries = [operation("predict", s, features=probe, gap=0) for s in range(args.kill_streams)]
                served = [result["probabilities"] for result in await clients[0].batch(queries)]
                learned = [
                    (await clients[0].call(f"/streams/{s}"))["learned"] for s in range(args.kill_streams)
                ]

    difference = 0.0
    for witness, probabilities in zip(witnesses, served, strict=True):
        pool.open(witness.stream)
        for index, spare_rows in enumerate(witness.gaps):
            x, y = witness.example(index)
            for gap in range(spare_rows + 1):
                pool.predict([witness.stream], [x], [gap])
            pool.learn([witness.stream], [x], [y])
        expected = list(pool.predict([witness.stream], [probe], [0])[0].values())
        difference = max(difference, np.abs(np.subtract(probabilities, expected)).max())
    ids = Counter(row_id for witness in witnesses for row_id in witness.ids)
    return {
        "kills": args.kills,
        "labels_acknowledged": sum(witness.acknowledged for witness in witnesses),
        "labels_learned": sum(learned),
        "labels_lost": lost,
        "ids_reused": ids.total() - len(ids),
        "largest_difference_from_unkilled": difference,
    }


async def measure_memory(args: argparse.Namespace) -> Figures:
    """One server: a run in which every row gets its label, then as long a run in which none does."""
    warm_pool(args.budget)
    streams, examples = range(args.memory_streams), draw(0, 9973)
    steps = -(-args.memory_rows // len(streams))
    figures: Figures = {"rows_in_each_run": steps * len(streams)}
    with tempfile.TemporaryDirectory() as folder, server(folder, budget=args.budget) as (process, port):
        (client,) = await connect(port, 1)
        for run in ("labelled", "never_labelled"):
            memory, disk, cpu = [], [], sum(process.cpu_times()[:2])
            labels: list[Figures] = []
            for step in range(steps):
                chosen = [examples[(step * len(streams) + s) % len(examples)] for s in streams]
                rows = [operation("predict", s, features=chosen[s][0]) for s in streams]
                results = (await client.batch(labels + rows))[-len(rows) :]
                if run == "labelled":
                    labels = [operation("label", s, id=results[s]["id"], label=chosen[s][1]) for s in streams]
                if (step + 1) * 10 // steps > step * 10 // steps:
                    memory.append(round(process.memory_info().rss / 2**20, 1))
                    disk.append(megabytes(folder))
            cpu = sum(process.cpu_times()[:2]) - cpu
            figures[run] = {"rss_mb_by_tenth": memory, "disk_mb_by_tenth": disk, "server_cpu_seconds": cpu}
    return figures


async def measure_streams(args: argparse.Namespace) -> Figures:
    """Many streams of ten labelled rows each, then a clean stop."""
    with tempfile.TemporaryDirectory() as folder, server(folder, budget=args.budget) as (process, port):
        (client,) = await connect(port, 1)
        memory, disk = 0.0, 0.0
        for start in range(0, args.small_streams, 200):
            await batches(
                client, {s: draw(s, 10) for s in range(start, min(start + 200, args.small_streams))}
            )
            memory, disk = max(memory, process.memory_info().rss / 2**20), max(disk, megabytes(folder))
        stopping = time.perf_counter()
        process.terminate()
        process.wait(120)
        seconds = time.perf_counter() - stopping
        return {"rss_mb": memory, "disk_mb": max(disk, megabytes(folder)), "stop_seconds": seconds}


async def measure_heavy(args: argparse.Namespace) -> Figures:
    """How long another stream and /health wait beside one wide batch, and beside its replay after a kill."""
    warm_pool(args.budget)
    rng, light = np.random.default_rng(0), draw(0, FIRST_EAGER_ROWS + 2)
    rows = rng.normal(size=(args.heavy_rows, args.heavy_columns)).round(4).tolist()
    wide = [operation("learn", 1, features=dict(enumerate(row)), label=row[0] > 0) for row in rows]
    query = operation("predict", 0, features=light[0][0], keep=False)

    async def poll(client: Client, heavy: asyncio.Task, *request: Any) -> float:
        client.seconds.clear()
        while not client.seconds or not heavy.done():
            await client.call(*request)
            await asyncio.sleep(0.02)
        return max(client.seconds)

    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for run, operations in {"batch": wide, "replay": wide[:1]}.items():
            with server(folder, budget=args.budget) as (_, port):
                sender, other, watcher = await connect(port, 3)
                await other.batch([operation("learn", 0, features=x, label=y) for x, y in light])
                heavy = asyncio.create_task(sender.batch(operations))
                waits = await asyncio.gather(
                    poll(other, heavy, "/predict", query), poll(watcher, heavy, "/health")
                )
                await heavy
                figures[run] = dict(
                    zip(
                        ("seconds", "longest_other", "longest_health"), [*sender.seconds, *waits], strict=True
                    )
                )
    return figures


PARTS = {
    "load": measure_load,
    "kills": measure_kills,
    "memory": measure_memory,
    "streams": measure_streams,
    "heavy": measure_heavy,
}
SIZES = {  # option: (full, toy, meaning)
    "budget": (None, 32, "rows remembered, if not the server's default"),
    "clients": (64, 4, "load: concurrent connections"),
    "streams": (256, 8, "load: streams, shared among the clients"),
    "history": (5000, 32, "load: rows that each stream has learned before"),
    "rows": (128, 8, "load: timed rows in each stream"),
    "kills": (20, 1, "kills: how many"),
    "kill_streams": (16, 4, "kills: streams, each with a client"),
    "kill_within": (8, 1, "kills: the longest load before one, in seconds"),
    "memory_rows": (1_000_000, 160, "memory: rows in each of the two runs"),
    "memory_streams": (8, 8, "memory: streams that the rows are spread over"),
    "small_streams": (10_000, 10, "streams: how many"),
    "heavy_rows": (500, 8, "heavy: rows in the batch"),
    "heavy_columns": (1000, 20, "heavy: columns in each"),
    "timeout": (3600, 120, "seconds after which a part is given up"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("runs/server.json"))
    for name, (full, _, meaning) in SIZES.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, help=f"{meaning} (default: {full})")
    args = parser.parse_args()
    for name, (full, toy, _) in SIZES.items():
        setattr(args, name, getattr(args, name) or (toy if args.toy else full))

    report = {
        "hardware": describe_hardware(StreamPool(device="cpu").setup.device),
        "sizes": {name: getattr(args, name) for name in SIZES},
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        report[part] = uvloop.run(asyncio.wait_for(PARTS[part](args), args.timeout))
        print(json.dumps({part: report[part]}, indent=2), flush=True)
        args.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
