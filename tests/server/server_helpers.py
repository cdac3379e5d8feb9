"""Rows, a reference, and the server as a shard, an app and a process, for the server's tests."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from tfmcache.server import dispatcher
from tfmcache.server.app import create_app
from tfmcache.server.folder import prepare_folder
from tfmcache.server.messages import Learn, Predict
from tfmcache.server.settings import Settings
from tfmcache.server.shard import Shard
from tfmcache.serving.pool import StreamPool

BUDGET = 16  # With one column and two classes throughout, few graphs are traced.
PROBE = {"x": 0.3}


def examples(seed, count):
    values = np.random.default_rng(seed).normal(size=count).tolist()
    return [({"x": x}, "up" if (x > 0) == seed % 2 else "down") for x in values]


def alone(rows, gap=0):
    """The probabilities that a stream gives outside the server, to within float32 rounding."""
    pool = StreamPool(budget=BUDGET, device="cpu")
    pool.open(0)
    for x, y in rows:
        pool.learn([0], [x], [y])
    return pytest.approx(list(pool.predict([0], [PROBE], [gap])[0].values()), abs=1e-5)


def settings(folder, **options):
    return prepare_folder(Settings(folder, **{"budget": BUDGET, "device": "cpu"} | options))


def open_shard(folder, **options):
    return Shard(settings(folder, **options))


def run(shard, operations):
    """Slice after slice, until every operation has its result."""
    names = dict.fromkeys(operation.stream for operation in operations)
    queues, results = {n: [o for o in operations if o.stream == n] for n in names}, {n: [] for n in names}
    while left := {n: queue[len(results[n]) :] for n, queue in queues.items() if queue[len(results[n]) :]}:
        for name, answers in shard.run(left)[0].items():
            results[name] += answers
    return [results[operation.stream].pop(0) for operation in operations]


def lessons(name, rows):
    return [Learn(stream=name, features=x, label=y) for x, y in rows]


def probe(shard, name="s"):
    return run(shard, [Predict(stream=name, features=PROBE, keep=False, gap=0)])[0]


def crash(shard):
    """Leave the files as `kill -9` would."""
    files = {file: file.read_bytes() for file in shard.store.path.parent.glob("*.sqlite*")}
    shard.store.close()
    for file, content in files.items():
        file.write_bytes(content)


@contextmanager
def started(folder, token=None, **options):
    app = create_app(dispatcher.Dispatcher(dispatcher.local_shards(settings(folder, **options))), token)
    with TestClient(app, "http://127.0.0.1:8000") as client:
        yield client


def post(client, op, stream="s", status=200, **fields):
    response = client.post(f"/{op}", json={"stream": stream, **fields})
    assert response.status_code == status, response.text
    return response.json()


@contextmanager
def served(folder, *options, env=None):
    """Yields the process and a client, and ends the process with SIGKILL."""
    command = [sys.executable, "-m", "tfmcache.cli", "serve", "--data", str(folder), "--port=0"]
    command += [f"--budget={BUDGET}", "--device=cpu", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TFMCACHE_TOKEN": ""} | (env or {})
    ) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            headers = {"Authorization": f"Bearer {(folder / 'token').read_text()}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
