import pickle

import pytest
import safetensors
import safetensors.torch
import torch

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.models import tensorfile
from tfmcache.models.checkpoint import load_checkpoint, shipped_folder


def test_the_shipped_checkpoint_is_small_and_describes_itself():
    path = shipped_folder() / "default.safetensors"
    assert path.stat().st_size < 16 * 2**20
    with safetensors.safe_open(path, "pt") as file:
        assert {"config", "format_version", "training"} <= file.metadata().keys()
    assert load_checkpoint().training["command"].startswith("python train.py")


def test_untrained_is_the_same_architecture_with_other_weights():
    trained, untrained = load_checkpoint(), load_checkpoint("untrained")
    assert trained.model.config == untrained.model.config and trained.fingerprint != untrained.fingerprint


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-5] + bytes([content[-5] ^ 1]) + content[-4:],
        lambda content: content.replace(b'window\\": 24', b'window\\": 25'),
        lambda content: pickle.dumps({"weights": 1}),
        lambda content: safetensors.torch.save({"other": torch.ones(1)}),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_by_name(tiny_checkpoint, damage):
    path = tiny_checkpoint()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors is (damaged|not a tfmcache checkpoint)"):
        load_checkpoint(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (path := tmp_path / "new").write_bytes(tensorfile.pack("checkpoint", 99, {}, {}))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        load_checkpoint(path)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_atomically(path := tmp_path / "file", b"old")

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_setting_from_a_newer_release_asks_for_an_upgrade(tmp_path):
    header = {"config": {"nanotabstream": {"new_stage": True}}, "training": {}}
    (path := tmp_path / "new").write_bytes(tensorfile.pack("checkpoint", 2, {}, header))
    with pytest.raises(InputError, match=r"new_stage.*upgrade"):
        load_checkpoint(path)
