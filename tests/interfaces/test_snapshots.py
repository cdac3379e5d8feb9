import json
import pickle
import shutil
from pathlib import Path

import pytest

from tfmcache import StreamClassifier, StreamPool
from tfmcache.errors import InputError
from tfmcache.models import checkpoint
from tfmcache.serving import setup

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


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format*/nano*")), ids=lambda folder: folder.name)
def test_files_of_every_released_format_resume_as_they_did(folder):
    model = StreamClassifier.load(folder / "snapshot.safetensors", folder / "checkpoint.safetensors")
    for row in json.loads((folder / "continuation.json").read_text()):
        assert model.predict_proba_one(row["x"]) == pytest.approx(row["answer"], abs=1e-4)
        model.learn_one(row["x"], row["y"])


SHIPPED = FIXTURES / "shipped1"  # written by release 0.1.0, with the checkpoint that it shipped
ROWS = json.loads((SHIPPED / "rows.json").read_text())


@pytest.fixture(params=["as shipped", "renamed"])
def shipped(request, tmp_path, tiny_checkpoint, monkeypatch):
    if request.param == "renamed":
        for path in checkpoint.shipped_folder().glob("*.safetensors"):
            shutil.copy(path, tmp_path / f"old-{path.name}")
        shutil.copy(tiny_checkpoint(), tmp_path / "default.safetensors")
        for module in (checkpoint, setup):
            monkeypatch.setattr(module, "shipped_folder", lambda: tmp_path)


@pytest.mark.parametrize("name", ["default", "untrained"])
def test_format_1_finds_its_shipped_checkpoint(shipped, name):
    for model in (
        StreamClassifier.load(SHIPPED / f"{name}.safetensors"),
        pickle.loads((SHIPPED / f"{name}.pickle").read_bytes()),
    ):
        model = pickle.loads(pickle.dumps(model))
        for (x, y), answer in zip(ROWS["next"], ROWS[name], strict=True):
            assert model.predict_proba_one(x) == pytest.approx(answer, abs=1e-4)
            model.learn_one(x, y)


def test_a_pickle_that_named_a_budget_above_the_window_opens():
    assert pickle.loads((SHIPPED / "budget_10000.pickle").read_bytes()).clone().budget == 2048


def test_a_format_1_stream_moves_to_another_checkpoint(tiny_checkpoint):
    moved = StreamClassifier.load(
        SHIPPED / "default.safetensors", tiny_checkpoint("nanotabpfn"), relearn=True
    )
    assert moved.budget == moved._pool[0].cache.written == 16 and moved.delay is None
    assert list(moved.predict_proba_one({})) == list(ROWS["default"][0])


@pytest.mark.parametrize("rows", [0, 5, 12, 30])
@pytest.mark.parametrize(
    ("family", "mask", "window"), [("nanotabstream", "sliding", 8), ("nanotabpfn", "sinks", 8)]
)
def test_relearning_equals_learning_the_stored_rows(tiny_checkpoint, drawn, family, mask, window, rows):
    old, new = StreamPool(tiny_checkpoint(family, mask, window)), StreamPool(budget=20)
    x, y = [dict(enumerate(row)) for row in drawn(31)[0]], [row // 3 % 2 ^ row % 2 for row in range(30)]
    old.open("a")
    old.learn(["a"] * rows, x[:rows], y[:rows])
    new.open("moved", old.snapshot("a"), relearn=True)
    new.open("fresh")
    stored = slice(rows - window if rows > old.setup.budget else 0, rows)
    new.learn(["fresh"] * len(y[stored]), x[stored], y[stored])
    moved, fresh = new.predict(["moved", "fresh"], [x[30]] * 2)
    assert moved == pytest.approx(fresh, abs=1e-4)


def test_a_new_snapshot_is_private_and_an_old_one_keeps_its_mode_and_link(tmp_path):
    model, path, link = StreamClassifier(), tmp_path / "stream", tmp_path / "link"
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    link.symlink_to(path)
    model.learn_one({"x": 1}, "a")
    model.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert StreamClassifier.load(path).predict_one({}) == "a"
