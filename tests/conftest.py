import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import priors
from tfmcache.models import build_model
from tfmcache.models.checkpoint import save_checkpoint
from tfmcache.models.config import ModelConfig, NanoTabICLSize, NanoTabPFNSize

torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_graph_cache(tmp_path_factory):
    """Shared by the test processes of one run, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    os.environ["TFMCACHE_CACHE"] = str(
        (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "graphs"
    )


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Makes a small random checkpoint of any family and mask."""

    def make(
        model="nanotabstream",
        mask="sliding",
        window=24,
        inducing=0,
        late_records=False,
        recall=False,
        **options,
    ):
        config = ModelConfig(model, mask, window, **options)
        config.nanotabstream.late_records, config.nanotabstream.recall = late_records, recall
        config.nanotabpfn = NanoTabPFNSize(layers=2, width=16, heads=2, hidden=16, classes=4)
        config.nanotabicl = NanoTabICLSize(16, 2, 1, 1, 2, summary_tokens=2, classes=4, inducing=inducing)
        torch.manual_seed(0)
        path = tmp_path_factory.mktemp("checkpoint") / "model.safetensors"
        save_checkpoint(build_model(config), path, {})
        return path

    return make


@pytest.fixture(scope="session")
def drawn():
    """Makes one stream from the prior, with classes numbered by first appearance."""

    def make(rows, columns=4, classes=3, seed=0):
        x, y, *_ = priors.sample(1, rows, columns, classes, seed=seed)
        _, first, codes = np.unique(y[0], return_index=True, return_inverse=True)
        return x[0].double().numpy(), first.argsort().argsort()[codes]

    return make


@pytest.fixture
def shared_streams():
    folder = Path(__file__).parents[2] / "shared" / "streams"
    if not folder.is_dir():
        pytest.skip("the evaluation streams are not here")
    return folder
