"""What a GPU needs of the code, checked without one: torch's meta device stands in for the other side."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tfmcache.models import FAMILIES
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.state import empty_state
from tfmcache.serving import step
from tfmcache.serving.replay import Replay
from tfmcache.serving.runtimes import EagerRuntime
from tfmcache.serving.setup import Setup
from tfmcache.training.batches import draw_batch, predict_batch
from tfmcache.training.config import load_config

pytestmark = pytest.mark.parametrize("family", FAMILIES)


class OnlyOn(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.device.type == self.device for tensor in tensors if tensor.ndim), operation
        return operation(*arguments, **keywords or {})


def test_the_step_never_waits_for_the_host_as_cuda_graphs_require(tiny_checkpoint, family, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta mode
    meta = torch.device("meta")  # has no values, so reading one raises
    setup = Setup(load_checkpoint(tiny_checkpoint(family, "sinks", recency_bias=True), meta), 24, meta)
    shape = setup.shape(3, 2)
    runtime = EagerRuntime(setup, shape, layout := setup.layout(shape), empty_state(layout, 4, meta))
    slots, x = torch.zeros(2, dtype=torch.long, device=meta), torch.zeros(2, 3, device=meta).double()
    with OnlyOn("meta"):
        logits, *_ = runtime._step(step.predict, slots, x, torch.zeros(2, device=meta))
        (entries,) = runtime._step(step.encode, slots, x, torch.zeros(2, shape.classes, device=meta))
        runtime._write(slots, slots, x, entries)
    assert logits.shape == (2, shape.classes)


def test_replay_and_training_name_the_device_of_every_tensor(tiny_checkpoint, drawn, family):
    checkpoint, (x, y) = tiny_checkpoint(family), drawn(40)
    expected, replay = Replay(checkpoint, delay=2).feed(x, y), Replay(checkpoint, delay=2, device="cpu")
    config = load_config([f"model={family}", "window=24", "rows=16", "batch=1", "prior.delay_share=1"])
    with torch.device("meta"), OnlyOn("cpu"):  # a tensor made with no device lands on the wrong one
        answers = replay.feed(x, y)
        logits, _ = predict_batch(replay.setup.model, draw_batch(config, replay.setup.model, [0]))
    np.testing.assert_allclose(answers, expected, atol=1e-3)
    assert logits.isfinite().all()
