import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from server_helpers import PROBE, alone, crash, examples, lessons, open_shard, probe, run, started

from tfmcache.errors import InputError
from tfmcache.models.checkpoint import shipped_folder
from tfmcache.server import folder, migration
from tfmcache.server.messages import Delete, Label, Learn, Operations, Predict
from tfmcache.serving.pool import StreamPool

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format1/server"


@pytest.fixture
def format_1(tmp_path):
    """Release 0.1.0 was killed on it, with snapshots, logged labels and waiting rows."""
    with tarfile.open(FORMAT_1 / "store.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    return json.loads((FORMAT_1 / "continuation.json").read_text())


def fail(*_):
    raise KeyboardInterrupt


def test_a_format_1_folder_opens_whole_with_no_options(tmp_path, format_1, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migration, "_flush", fail)  # a first try is cut short
        open_shard(tmp_path, budget=None)
    with started(tmp_path, budget=None) as client:
        for found, saved in zip(client.get("/streams").json()["streams"], format_1["streams"], strict=True):
            assert found.items() >= saved.items()
        results = client.post("/batch", json={"operations": format_1["operations"]}).json()["results"]
        for found, saved in zip(results, format_1["results"], strict=True):
            assert found.pop("probabilities", 0) == pytest.approx(saved.pop("probabilities", 0), abs=1e-5)
            assert found == saved
        assert client.get("/health").status_code == 200
        assert {file.stat().st_mode & 0o077 for file in tmp_path.iterdir()} == {0}


def test_damage_in_a_format_1_folder_stays_with_its_stream(tmp_path, format_1):
    with closing(sqlite3.connect(tmp_path / "shard-0.sqlite", isolation_level=None)) as db:
        db.execute("UPDATE log SET features = x'7b' WHERE number = 22")
    shard = open_shard(tmp_path, budget=None)
    assert shard.run({})[1].damaged == ["shop"] and probe(shard, "young")["status"] == 200


def test_a_format_1_folder_moves_to_another_checkpoint(tmp_path, format_1, tiny_checkpoint):
    with started(tmp_path, checkpoint=str(tiny_checkpoint()), budget=None, upgrade=True) as client:
        results = client.post("/batch", json={"operations": format_1["operations"]}).json()["results"]
    for found, saved in zip(results, format_1["results"], strict=True):
        assert all(found.get(key) == saved.get(key) for key in ("status", "applied", "learned", "classes"))


def test_a_format_1_folder_moves_to_the_default_and_its_long_memory(tmp_path, format_1):
    with closing(open_shard(tmp_path, budget=None)) as shard:
        assert shard.residents.pools["classification"].setup.checkpoint.name == "window-only"
    open_shard(tmp_path, budget=None, upgrade=True).close()
    shard = open_shard(tmp_path, budget=None)
    results = run(shard, Operations(operations=format_1["operations"]).operations)
    for found, saved in zip(results, format_1["results"], strict=True):
        assert all(found.get(key) == saved.get(key) for key in ("status", "applied", "learned", "classes"))
    memory = shard.residents.pools["classification"]["shop"].cache.memory
    assert memory.budget == 65_536 and memory.written >= 16


def test_a_folder_keeps_its_checkpoint_when_the_default_changes(tmp_path, monkeypatch, tiny_checkpoint):
    shard, rows = open_shard(tmp_path / "data"), examples(0, 4)
    run(shard, lessons("s", rows))
    expected = alone(rows)
    shard.close()
    (shipped := tmp_path / "shipped").mkdir()
    shutil.copy(shipped_folder() / "default.safetensors", shipped / "former.safetensors")
    shutil.copy(shipped_folder() / "regressor.safetensors", shipped)
    shutil.copy(tiny_checkpoint(), shipped / "default.safetensors")
    for module in ("models.checkpoint", "serving.setup"):
        monkeypatch.setattr(f"tfmcache.{module}.shipped_folder", lambda: shipped)
    with closing(open_shard(tmp_path / "data", budget=None)) as shard:
        assert probe(shard)["probabilities"] == expected
    (shipped / "former.safetensors").unlink()
    with pytest.raises(InputError, match="not here"):
        open_shard(tmp_path / "data", budget=None)


def test_an_upgrade_is_all_or_nothing(tmp_path, monkeypatch, tiny_checkpoint):
    shard, rows, other = open_shard(tmp_path, snapshot_every=4), examples(0, 7), str(tiny_checkpoint())
    for operation in lessons("first", rows[:6]) + lessons("s", rows[:6]):
        run(shard, [operation])
    (waiting,) = run(shard, [Predict(stream="s", features=rows[6][0])])
    crash(shard)
    relearn = folder._relearn
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "_relearn", lambda name, *rest: (fail if name == "s" else relearn)(name, *rest))
        open_shard(tmp_path, checkpoint=other, budget=8, upgrade=True)
    with closing(open_shard(tmp_path, budget=None)) as shard:
        assert probe(shard, "first")["probabilities"] == alone(rows[:6])

    open_shard(tmp_path, checkpoint=other, budget=8, upgrade=True).close()
    shard, pool = open_shard(tmp_path, budget=None), StreamPool(other, 8, "cpu")
    assert run(shard, [Label(stream="s", id=waiting["id"], label=rows[6][1])])[0]["learned"] == 7
    pool.open(0)
    pool.learn([0] * 7, *zip(*rows, strict=True))
    expected = list(pool.predict([0], [PROBE], [0])[0].values())
    assert probe(shard)["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_a_regression_stream_outlives_a_crash_and_ties_the_folder_to_its_regressor(tmp_path, format_1):
    open_shard(tmp_path, budget=None, regressor="untrained:regressor").close()
    shard = open_shard(tmp_path, budget=None, snapshot_every=5)
    for x, _ in examples(0, 8):
        run(shard, [Learn(stream="s", features=x, label=50 + x["x"], task="regression")])
    expected, classes = probe(shard)["quantiles"], probe(shard, "shop")
    crash(shard)
    with closing(open_shard(tmp_path, budget=None)) as shard:
        assert probe(shard)["quantiles"] == pytest.approx(expected) and probe(shard, "shop") == classes
    for options in ({"regressor": "default"}, {"checkpoint": "regressor"}):
        with pytest.raises(InputError, match=r"--regressor,? is for"):
            open_shard(tmp_path, budget=None, **options)
    with pytest.raises(InputError, match="made with --regressor"):
        open_shard(tmp_path, budget=None, regressor="untrained:regressor")
    open_shard(tmp_path, regressor="untrained:regressor", upgrade=True).close()
    shard = open_shard(tmp_path, budget=None)
    assert shard.store.made_with["regressor"] == "untrained:regressor"
    assert probe(shard)["prediction"] == pytest.approx(50, abs=2)


def test_a_folder_opens_once_and_only_as_it_was_made(tmp_path):
    open_shard(tmp_path).close()
    for setting, value in [("checkpoint", "untrained"), ("budget", 8), ("shards", 2)]:
        with pytest.raises(InputError, match=f"made with (fewer )?--{setting}"):
            open_shard(tmp_path, **{setting: value})
    with closing(open_shard(tmp_path)), pytest.raises(InputError, match="another server"):
        open_shard(tmp_path)
    with closing(sqlite3.connect(tmp_path / "shard-0.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="store format 99"):
        open_shard(tmp_path)


@pytest.mark.parametrize(
    "content", [None, b"", b"something else " * 100, slice(5000)], ids=lambda c: str(c)[:9]
)
def test_a_ruined_shard_file_is_never_taken_for_an_empty_one(tmp_path, content):
    with closing(open_shard(tmp_path)) as shard:
        run(shard, lessons("s", examples(0, 2)))
    path = tmp_path / "shard-0.sqlite"
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(InputError, match=r"shard-0\.sqlite.*--salvage"):
        open_shard(tmp_path)
    if content:
        with pytest.raises(InputError, match="move it away"):
            open_shard(tmp_path, salvage=True)
        path.unlink()
    shard = open_shard(tmp_path, salvage=True)
    assert "damaged" in probe(shard)["detail"] and run(shard, [Delete("s")])[0]["status"] == 200


def test_damaged_settings_are_named_and_can_be_given_again(tmp_path):
    with closing(open_shard(tmp_path)) as shard:
        run(shard, lessons("s", examples(0, 2)))
        shard.store.db.execute("UPDATE made_with SET setting = 'bucget' WHERE setting = 'budget'")
    with pytest.raises(InputError, match="damaged settings"):
        open_shard(tmp_path)
    open_shard(tmp_path, salvage=True).close()
    assert probe(open_shard(tmp_path, budget=None))["probabilities"] == alone(examples(0, 2))
