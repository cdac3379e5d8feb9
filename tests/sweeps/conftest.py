from pathlib import Path
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def offline_in_the_checkout(monkeypatch):
    """Sweep files name their recipes from the checkout, and the local command sets wandb's variables."""
    monkeypatch.chdir(Path(__file__).parents[2])
    with mock.patch.dict("os.environ", WANDB_MODE="offline"):
        yield
