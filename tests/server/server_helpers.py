"""Rows, a reference and a real server process for the server's tests."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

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


@contextmanager
def served(folder, *options, env=None):
    """Yields the process and a client, and ends the process with SIGKILL."""
    command = [sys.executable, "-m", "tfmcache.cli", "serve", "--data", str(folder), "--port=0"]
    command += [f"--budget={BUDGET}", "--device=cpu", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
