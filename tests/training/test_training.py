import csv
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from priors.drift import DRIFTS
from tfmcache.errors import InputError
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.training.config import load_config
from tfmcache.training.run import train

ROOT = Path(__file__).parents[2]
TINY = [
    "window=32",
    "rows=32",
    "history=32",
    "batch=2",
    "validation_streams=1",
    "prior.max_columns=3",
    "prior.max_classes=4",
    "device=cpu",
    "warmup_steps=1",
    "wandb_project=None",
    "nanotabpfn.width=16",
    "nanotabpfn.layers=1",
    "nanotabicl.width=16",
    "nanotabicl.context_blocks=1",
]


def weights(path):
    return torch.cat([value.flatten() for value in load_checkpoint(path).model.state_dict().values()])


@pytest.mark.parametrize("mask", ["bidirectional", "causal", "sliding"])
@pytest.mark.parametrize("family", ["nanotabstream", "nanotabpfn", "nanotabicl"])
def test_every_family_trains_under_every_mask(tmp_path, family, mask):
    path = train(
        [*TINY, f"model={family}", f"mask={mask}", "steps=2", "prior.delay_share=0.5", f"out={tmp_path}"]
    )
    checkpoint = load_checkpoint(path)
    torch.manual_seed(0)
    initial = torch.cat(
        [value.flatten() for value in build_model(checkpoint.model.config).state_dict().values()]
    )
    assert weights(path).isfinite().all() and 0 < (weights(path) - initial).abs().max() < 0.1
    (row,) = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert all(0 <= float(row[f"val/accuracy_{drift}"]) <= 1 for drift in DRIFTS)


@pytest.mark.parametrize("optimizer", ["schedulefree", "adamw", "muon"])
def test_training_lowers_the_validation_loss(tmp_path, optimizer):
    options = ["model=nanotabpfn", f"optimizer={optimizer}", "lr=3e-3", "batch=16", "validation_streams=32"]
    short, long = (
        train([*TINY, *options, f"steps={steps}", f"out={tmp_path / str(steps)}"]) for steps in (1, 40)
    )
    losses = [load_checkpoint(path).training["metrics"]["val/loss"] for path in (short, long)]
    assert losses[1] < losses[0]


def test_a_killed_run_leaves_a_whole_checkpoint_and_resumes_to_the_same_weights(tmp_path):
    options = [*TINY, "model=nanotabpfn", "save_every=1"]
    killed = [*options, f"out={tmp_path / 'killed'}"]
    with subprocess.Popen([sys.executable, ROOT / "train.py", *killed, "steps=100000"]) as process:
        while process.poll() is None and not (tmp_path / "killed" / "resume.ckpt").exists():
            time.sleep(0.05)
        process.kill()
    steps = load_checkpoint(tmp_path / "killed" / "model.safetensors").training["metrics"]["step"] + 3
    resumed = train([*killed, f"steps={steps}"])
    straight = train([*options, f"out={tmp_path / 'straight'}", f"steps={steps}"])
    torch.testing.assert_close(weights(resumed), weights(straight), atol=1e-4, rtol=0)
    finished = resumed.read_bytes()
    assert train([*killed, f"steps={steps}"]).read_bytes() == finished


def test_two_processes_train_on_different_data(tmp_path):
    options = [*TINY, "steps=3", "optimizer=adamw"]
    command = [sys.executable, ROOT / "train.py", *options, "devices=2", f"out={tmp_path / 'two'}"]
    subprocess.run(command, check=True, timeout=200)
    two, one = tmp_path / "two" / "model.safetensors", train([*options, f"out={tmp_path / 'one'}"])
    assert load_checkpoint(two).training["hardware"]["devices"] == 2
    # The same data on both ranks would average to the gradient of one.
    assert (weights(two) - weights(one)).abs().mean() > 1e-4


def test_minutes_bound_a_run_and_wandb_logs_offline_without_a_login(tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "WANDB_ERROR_REPORTING": "false"}
    command = [
        sys.executable,
        ROOT / "train.py",
        *TINY,
        "wandb_project=test",
        "minutes=0.01",
        f"out={tmp_path}",
    ]
    subprocess.run(command, check=True, timeout=200, env=environment, stdin=subprocess.DEVNULL)
    assert list((tmp_path / "wandb").glob("offline-run-*"))
    assert load_checkpoint(tmp_path / "model.safetensors").training["metrics"]["minutes"] >= 0.01


def test_another_run_is_never_overwritten(tmp_path):
    train([*TINY, "steps=1", f"out={tmp_path}"])
    with pytest.raises(InputError, match="another window"):
        train([*TINY, "window=16", "steps=1", f"out={tmp_path}"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("windw=3", "did you mean 'window'"),
        ("mask=slidng", "did you mean 'sliding'"),
        ("model=nanoTabPFN", "did you mean 'nanotabpfn'"),
        ("prior.max_colums=3", "did you mean 'prior.max_columns'"),
        ("prior.drifts=[abrubt]", "did you mean 'abrupt'"),
        ("window=many", "window.*Integer"),
        ("window=0", "window must be above 0"),
        ("minutes=-1", "minutes must be above 0"),
        ("steps", "expected key=value"),
    ],
)
def test_a_mistake_is_named(argument, message):
    with pytest.raises(InputError, match=message):
        load_config([argument])


def test_the_recipe_is_the_one_that_made_the_shipped_checkpoint():
    recipe, used = load_config([f"config={ROOT}/configs/default.yaml"]), load_checkpoint().training["config"]
    for key in ("model", "mask", "window", "steps", "batch", "lr", "optimizer", "seed", "warmup_steps"):
        assert getattr(recipe, key) == used[key]


def test_imports_point_one_way():
    def loaded(modules):
        script = f"import sys, {modules}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not loaded("tfmcache.training.run") & {"wandb", "river", "onnxruntime"}
    assert not loaded("tfmcache.serving.pool, tfmcache.serving.replay") & {
        "lightning",
        "wandb",
        "priors",
        "river",
    }
