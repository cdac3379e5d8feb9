"""Traces the step to an ONNX graph for rings of any size, which is kept on disk for the next process."""

import contextlib
import hashlib
import importlib
import io
import logging
import os
import sys
import tempfile
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import platformdirs
import torch
from torch import Tensor, nn

from tfmcache.atomic import write_atomically
from tfmcache.models.state import empty_state
from tfmcache.serving import host
from tfmcache.serving.runtimes import StepFunction
from tfmcache.serving.setup import Setup, Shape

FOLDER_BYTES = 64 << 20

Inputs = tuple[tuple[tuple[int, ...], str], ...]  # the shape and type of each array that a step takes


def cache_folder() -> Path:
    return Path(os.environ.get("TFMCACHE_CACHE") or platformdirs.user_cache_dir("tfmcache"))


@cache
def _code_version() -> str:
    """Editing a model must not bring back the graph of its old code."""
    package = Path(__file__).parents[1]
    own = [package / "serving" / f"{name}.py" for name in ("step", "export", "unit_axes")]
    code = b"".join(file.read_bytes() for file in [*sorted((package / "models").rglob("*.py")), *own])
    return hashlib.sha256(code).hexdigest() + torch.__version__ + onnxruntime.__version__


class _Traceable(nn.Module):
    def __init__(self, setup: Setup, shape: Shape, function: StepFunction) -> None:
        super().__init__()
        self.model, self.layout, self.function = setup.model, setup.layout(shape), function

    def forward(self, written: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        state = {"written": written} | dict(zip(self.layout, tensors, strict=False))
        return self.function(self.model, self.layout, state, *tensors[len(self.layout) :])


def _trace(setup: Setup, shape: Shape, function: StepFunction, inputs: Inputs) -> bytes:
    layout = setup.layout(shape)
    graph: Any = io.BytesIO()
    with host.exclusive, host.own_settings(setup.device), torch.inference_mode(False), torch.no_grad():
        state = empty_state(layout, streams=inputs[0][0][0])
        arrays = {f"arg{index}": torch.from_numpy(np.zeros(*kind)) for index, kind in enumerate(inputs)}
        with warnings.catch_warnings(), setup.device:
            warnings.simplefilter("ignore")
            # The newer exporter takes over ten times as long, which users would wait for at each new width.
            torch.onnx.export(
                _Traceable(setup, shape, function).eval(),
                (*state.values(), *arrays.values()),
                graph,
                input_names=[*state, *arrays],
                dynamic_axes={n: {len(f.lead) + 1: f"ring{f.rows}"} for n, f in layout.items() if f.is_ring},
                dynamo=False,
                opset_version=18,
            )
    return graph.getvalue()


def _path(setup: Setup, shape: Shape, function: StepFunction, inputs: Inputs, is_full: bool) -> Path:
    key = (
        _code_version(),
        setup.checkpoint.fingerprint,
        repr(setup.layout(shape)),
        function.__name__,
        inputs,
        is_full,
    )
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.graph"


def prepare(setup: Setup, shape: Shape, function: StepFunction, inputs: Inputs) -> None:
    """Importing onnx takes as long as a trace, so an earlier row does it if one is coming."""
    if "onnx" not in sys.modules and not _path(setup, shape, function, inputs, False).exists():
        with contextlib.suppress(ImportError):  # the trace reports it
            importlib.import_module("onnx")


@lru_cache(maxsize=64)
def _load_graph(
    setup: Setup, shape: Shape, function: StepFunction, inputs: Inputs, is_full: bool
) -> bytes | None:
    path = _path(setup, shape, function, inputs, is_full)
    stored = b""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        os.utime(path)
    if hashlib.sha256(stored[32:]).digest() == stored[:32]:
        return stored[32:]
    if is_full:
        if (graph := _load_graph(setup, shape, function, inputs, False)) is None:
            return None
        graph = _with_fixed_sizes(graph, {f.rows for f in setup.layout(shape).values() if f.is_ring})
    else:
        try:
            graph = _trace(setup, shape, function, inputs)
        except (ImportError, AttributeError, TypeError, ValueError, RuntimeError, Warning) as error:
            logging.getLogger("tfmcache").warning("Serving in eager torch, which is slower: %s", error)
            return None
    with contextlib.suppress(OSError):  # without a writable cache, each process traces for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(graph).digest() + graph)
        _prune(path.parent)
    return graph


def _prune(folder: Path) -> None:
    """The graphs that were used longest ago go."""
    files, total = [(path.stat(), path) for path in folder.glob("*.graph")], 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        if total and total + status.st_size > FOLDER_BYTES:
            path.unlink(missing_ok=True)
        total += status.st_size


@lru_cache(maxsize=64)
def load_session(
    setup: Setup, shape: Shape, function: StepFunction, inputs: Inputs, is_full: bool
) -> onnxruntime.InferenceSession | None:
    """A single-threaded session that all streams of this shape share, or None if torch cannot export one."""
    graph = _load_graph(setup, shape, function, inputs, is_full)
    return None if graph is None else _session(graph, onnxruntime.SessionOptions())


def _session(graph: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_mem_reuse = False  # measured 4% faster on tensors this small
    skipped = ["TransposeOptimizer"]  # it adds reshapes
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=skipped)


def _with_fixed_sizes(graph: bytes, rings: set[int]) -> bytes:
    """The operations on shapes then fold away."""
    from tfmcache.serving.unit_axes import drop_unit_axes  # imports onnx

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for rows in rings:
        options.add_free_dimension_override_by_name(f"ring{rows}", rows)
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = os.path.join(folder, "step.onnx")
        _session(graph, options)
        return drop_unit_axes(path).SerializeToString()
    return graph
