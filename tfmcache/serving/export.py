"""Traces the step to an ONNX graph, which is kept on disk for the next process."""

import contextlib
import hashlib
import io
import os
import threading
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import onnxruntime
import platformdirs
import torch
from torch import Tensor, nn

from tfmcache.atomic import write_atomically
from tfmcache.models.state import empty_state
from tfmcache.serving import step
from tfmcache.serving.runtimes import StepFunction
from tfmcache.serving.setup import Setup, Shape

_tracing = threading.Lock()  # the tracer has global state


def cache_folder() -> Path:
    return Path(os.environ.get("TFMCACHE_CACHE") or platformdirs.user_cache_dir("tfmcache"))


@cache
def _code_version() -> str:
    """Editing a model must not bring back the graph of its old code."""
    package = Path(__file__).parents[1]
    files = [*sorted((package / "models").rglob("*.py")), Path(step.__file__), Path(__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() + torch.__version__


class _Traceable(nn.Module):
    def __init__(self, setup: Setup, shape: Shape, function: StepFunction, names: list[str]) -> None:
        super().__init__()
        self.model, self.layout, self.function, self.names = setup.model, setup.layout(shape), function, names

    def forward(self, x: Tensor, extra: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        return self.function(self.model, self.layout, dict(zip(self.names, state, strict=True)), x, extra)


def _trace(setup: Setup, shape: Shape, function: StepFunction, streams: int) -> bytes:
    state = empty_state(setup.layout(shape), streams)
    x = torch.zeros(streams, shape.columns, dtype=torch.float64)
    extra = torch.zeros(streams) if function is step.predict else torch.zeros(streams, shape.classes)
    graph: Any = io.BytesIO()
    with _tracing, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # The newer exporter takes over ten times as long, which users would wait for at each new width.
        torch.onnx.export(
            _Traceable(setup, shape, function, list(state)).eval(),
            (x, extra, *state.values()),
            graph,
            input_names=["x", "extra", *state],
            dynamo=False,
            opset_version=18,
        )
    return graph.getvalue()


@lru_cache(maxsize=64)
def load_session(
    setup: Setup, shape: Shape, function: StepFunction, streams: int
) -> onnxruntime.InferenceSession:
    """A single-threaded session, shared by every stream of this checkpoint and shape."""
    key = (_code_version(), setup.checkpoint.fingerprint, setup.capacity, shape, function.__name__, streams)
    path = cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.graph"
    stored = b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
    checksum, graph = stored[:32], stored[32:]
    if hashlib.sha256(graph).digest() != checksum:
        graph = _trace(setup, shape, function, streams)
        with contextlib.suppress(OSError):  # without a writable cache, each process traces for itself
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, hashlib.sha256(graph).digest() + graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
