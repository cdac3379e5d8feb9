"""A model of CUDA on the CPU: real values, its rules on devices, and graphs that record and replay."""

import gc
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tfmcache.models import checkpoint

GPU_PROPERTIES = {"device": torch.device("cuda", 0), "is_cpu": False, "is_cuda": True}
READS = {Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__bool__, Tensor.__float__, Tensor.__index__}
UNCHECKED = ("__get__", "__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type")


def tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "gpu", False)


def placed(result):
    for tensor in tensors(result):
        tensor.untyped_storage().gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.capturing, self.replays, self.problems = False, 0, []
        # By capture stream: cuBLAS makes one at a stream's first product, and later graphs share it.
        self.workspaces = {}

    def waits(self):
        assert not self.capturing, "the host and the GPU meet during a capture"

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(getattr(function, "__self__", None), "__name__", "")
        if function.__name__ == "__get__" and name in GPU_PROPERTIES and on_gpu(arguments[0]):
            return GPU_PROPERTIES[name]
        if function.__name__ in UNCHECKED:
            return function(*arguments, **keywords)
        if function is Tensor.cpu or (function is Tensor.to and isinstance(arguments[1], str | torch.device)):
            to_gpu = function is Tensor.to and str(arguments[1]).startswith("cuda")
            if to_gpu == on_gpu(arguments[0]):
                return arguments[0]
            self.waits()
            return placed(arguments[0].clone()) if to_gpu else arguments[0].clone()
        if str(keywords.get("device")).startswith("cuda"):
            if function in (torch.tensor, torch.as_tensor):
                self.waits()
            return placed(function(*arguments, **keywords | {"device": "cpu"}))
        given = tensors(arguments, keywords)
        if not any(map(on_gpu, given)):
            return function(*arguments, **keywords)
        assert function not in (Tensor.numpy, Tensor.__array__, Tensor.to_mkldnn), function
        strays = [tensor for tensor in given if tensor.ndim and not on_gpu(tensor)]
        if function in READS or strays:
            self.waits()
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            if any(isinstance(i, list) or getattr(i, "dtype", None) == torch.bool for i in index):
                self.waits()
            strays = [t for t in tensors(arguments[0], arguments[2:]) if t.ndim and not on_gpu(t)]
        assert function in (Tensor.copy_, Tensor.to) or not strays, f"{function.__name__} mixes devices"
        return placed(function(*arguments, **keywords))

    @contextmanager
    def capture(self, graph, stream="default", capture_error_mode="global"):
        if self.capturing or gc.isenabled() or capture_error_mode != "thread_local":
            self.problems.append("another capture, the collector or another thread could break a capture")
        graph.stream, self.capturing = stream, True
        try:
            with graph:
                yield
        finally:
            self.capturing = False
        with torch._C.DisableTorchFunction():
            while graph.overwritten:
                tensor, before = graph.overwritten.pop()
                tensor.copy_(before)


class Graph(TorchDispatchMode):
    """A capture records operations, and their writes are undone. A replay runs them on the same tensors."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.operations, self.overwritten, self.stream, self.workspace = gpu, [], [], None, {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert (
            torch.Tag.dynamic_output_shape not in operation.tags or operation is torch.ops.aten.index.Tensor
        )
        if operation._schema.is_mutable:
            self.overwritten.append((arguments[0], arguments[0].clone()))
        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm", "matmul", "linear"):
            self.workspace = self.gpu.workspaces.setdefault(self.stream, {})
        result = operation(*arguments, **keywords or {})
        self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        self.gpu.replays += 1
        if self.workspace.get("freed"):
            self.gpu.problems.append("a graph outlived its workspace")
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for operation, arguments, keywords, result in self.operations:
                for old, new in zip(tensors(result), tensors(operation(*arguments, **keywords)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def __del__(self):
        if self.gpu.capturing:
            self.gpu.problems.append("a graph was destroyed during a capture")
        self.gpu.workspaces.pop(self.stream, {})["freed"] = True


@contextmanager
def pretend_gpu():
    gpu, autocast = PretendGpu(), torch.autocast
    with ExitStack() as stack:
        for name, value in {
            "autocast": lambda _, **options: autocast("cpu", **options),
            "cuda.is_available": lambda: True,
            "cuda.device_count": lambda: 1,
            "cuda.device": nullcontext,
            "cuda.CUDAGraph": lambda: Graph(gpu),
            "cuda.graph": gpu.capture,
            "_C._cuda_clearCublasWorkspaces": gpu.workspaces.clear,  # each stays in its own graph's pool
        }.items():
            stack.enter_context(mock.patch(f"torch.{name}", value, create=True))
        stack.enter_context(mock.patch("tfmcache.serving.runtimes._capture_stream", str))
        # Uncached, so that a later test on a real GPU gets no pretend weights.
        stack.enter_context(mock.patch("tfmcache.models.checkpoint._load", checkpoint._load.__wrapped__))
        with gpu:
            yield gpu
    assert not gpu.problems
