import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from server_helpers import BUDGET, PROBE, alone, examples

from tfmcache.errors import InputError
from tfmcache.server import residents, store
from tfmcache.server.messages import Delete, Inspect, Label, Learn, Predict, Refusal
from tfmcache.server.settings import Settings
from tfmcache.server.shard import Shard


def open_shard(folder, **options):
    return Shard(Settings(folder, **{"budget": BUDGET, "device": "cpu"} | options))


def lessons(name, rows):
    return [Learn(stream=name, features=x, label=y) for x, y in rows]


def probe(shard, name="s"):
    return shard.run([Predict(stream=name, features=PROBE, keep=False, gap=0)])[0]


def count(shard, table):
    return shard.store.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.parametrize("every", [1, 7, 100])
def test_a_stream_is_its_snapshot_and_its_log(tmp_path, monkeypatch, every):
    monkeypatch.setattr(store, "SNAPSHOT_PART_BYTES", 4096)
    shard, rows = open_shard(tmp_path, snapshot_every=every), examples(0, 24)
    for x, y in rows[:-1]:
        (answer,) = shard.run([Predict(stream="s", features=x)])
        shard.run([Label(stream="s", id=answer["id"], label=y)])
    (waiting,) = shard.run([Predict(stream="s", features=rows[-1][0])])
    assert count(shard, "log") == 23 % every
    shard.store.db.close()  # with no last snapshot

    shard = open_shard(tmp_path)
    shard.run([Label(stream="s", id=waiting["id"], label=rows[-1][1])])
    assert probe(shard)["probabilities"] == alone(rows)
    shard.run([Delete("s")])
    assert [count(shard, table) for table in ("streams", "rows", "log", "snapshots")] == [0] * 4


def test_idle_streams_leave_memory_and_come_back_whole(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(residents, "time", clock)
    shard, rows = open_shard(tmp_path, idle_seconds=10), examples(0, 20)
    now = 0
    shard.run(lessons("s", rows) + lessons("busy", rows))
    now = 6
    probe(shard, "busy")
    now = 12
    shard.run([])
    assert [info["in_memory"] for info in shard.run([Inspect("s"), Inspect("busy")])] == [False, True]
    assert len(shard.pool) == 1
    assert probe(shard)["probabilities"] == alone(rows)


def test_memory_is_bounded_by_bytes_even_within_a_batch(tmp_path, monkeypatch):
    shard, data = open_shard(tmp_path), {str(seed): examples(seed, 4) for seed in range(12)}
    size = residents.cache_bytes(shard.pool.setup, 1, 2)
    shard.residents.max_size, held, learn = 3 * size, [], shard.pool.learn
    monkeypatch.setattr(shard.pool, "learn", lambda *args: (held.append(len(shard.pool)), learn(*args)))
    shard.run([lesson for name, rows in data.items() for lesson in lessons(name, rows)])
    assert max(held) <= 5
    assert shard.usage() == {"streams": 12, "resident_streams": 3, "resident_bytes": 3 * size}
    assert [probe(shard, name)["probabilities"] for name in data] == list(map(alone, data.values()))


def test_a_full_disk_acknowledges_nothing_and_loses_nothing(tmp_path):
    shard, rows = open_shard(tmp_path), examples(0, 12)
    shard.run(lessons("s", rows[:8]))
    shard.store.db.execute("PRAGMA max_page_count = 1")  # no more than it has
    with pytest.raises(Refusal, match="full"):
        shard.run([*lessons("s", rows[8:]), Predict(stream="new", features={"x": "long" * 10_000})])
    assert probe(shard)["probabilities"] == alone(rows[:8])
    assert shard.usage()["streams"] == 1
    shard.store.db.execute("PRAGMA max_page_count = 100000")
    assert shard.run(lessons("s", rows[8:]))[-1]["learned"] == 12
    assert probe(shard)["probabilities"] == alone(rows)


def test_a_refused_label_leaves_its_row_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr("tfmcache.streams.labels.MAX_CLASSES", 2)
    shard = open_shard(tmp_path)
    *_, row = shard.run([*lessons("s", [(PROBE, "a"), (PROBE, "b")]), Predict(stream="s", features=PROBE)])
    refused, learned = shard.run([Label(stream="s", id=row["id"], label=label) for label in "ca"])
    assert refused["status"] == 422 and "at most 2 classes" in refused["detail"]
    assert learned == {"status": 200, "applied": True, "learned": 3}


def test_a_damaged_snapshot_fails_only_its_stream(tmp_path):
    shard, rows = open_shard(tmp_path), examples(0, 4)
    shard.run(lessons("s", rows) + lessons("sound", rows))
    shard.close()
    shard = open_shard(tmp_path)
    shard.store.write_snapshot(shard.store.find("s").key, b"cut short")
    assert "damaged" in probe(shard)["detail"]
    assert probe(shard, "sound")["probabilities"] == alone(rows)
    assert shard.run([Delete("s")])[0]["status"] == 200


def test_a_folder_opens_once_and_only_as_it_was_made(tmp_path):
    open_shard(tmp_path).close()
    for setting, value in [("checkpoint", "untrained"), ("budget", 8), ("shards", 2)]:
        with pytest.raises(InputError, match=f"made with --{setting}"):
            open_shard(tmp_path, **{setting: value})
    with closing(open_shard(tmp_path)), pytest.raises(InputError, match="another server"):
        open_shard(tmp_path)
    with closing(sqlite3.connect(tmp_path / "shard-0.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="store format 99"):
        open_shard(tmp_path)
    (tmp_path / "shard-0.sqlite").write_text("something else " * 100)
    with pytest.raises(InputError, match="not a database"):
        open_shard(tmp_path)
