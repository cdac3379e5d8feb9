import json
import pickle
from pathlib import Path

import pytest

from tfmcache import StreamClassifier
from tfmcache.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"


def taught(**options):
    model = StreamClassifier(**options)
    for row in range(45):
        model.learn_one({"n": row % 7, ("a", 1): "uv"[row % 2]}, (row % 3, "label"))
    return model


def test_save_and_load_resume_identically(tmp_path):
    model = taught(budget=16, delay=3)
    model.save(tmp_path / "stream")
    resumed = StreamClassifier.load(tmp_path / "stream")
    for row in range(30):
        x = {"n": row, ("a", 1): "vw"[row % 2]}
        assert resumed.predict_proba_one(x) == model.predict_proba_one(x)
        resumed.learn_one(x, (row % 3, "label")), model.learn_one(x, (row % 3, "label"))


def test_a_cut_snapshot_and_the_wrong_checkpoint_are_refused(tmp_path):
    taught(budget=16).save(path := tmp_path / "stream")
    with pytest.raises(InputError, match="belongs to the checkpoint default"):
        StreamClassifier.load(path, checkpoint="untrained")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="stream is damaged, cut short"):
        StreamClassifier.load(path)


def test_a_pickle_from_a_gpu_opens_anywhere():
    model = taught(budget=16)
    model.device = "cuda"
    expected = pytest.approx(model.predict_proba_one({"n": 1}), abs=1e-4)
    assert pickle.loads(pickle.dumps(model)).predict_proba_one({"n": 1}) == expected


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format*/*")), ids=lambda folder: folder.name)
def test_files_of_every_released_format_resume_as_they_did(folder):
    model = StreamClassifier.load(folder / "snapshot.safetensors", folder / "checkpoint.safetensors")
    for row in json.loads((folder / "continuation.json").read_text()):
        assert model.predict_proba_one(row["x"]) == pytest.approx(row["answer"], abs=1e-4)
        model.learn_one(row["x"], row["y"])
