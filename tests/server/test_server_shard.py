import resource
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
from server_helpers import PROBE, alone, crash, examples, lessons, open_shard, probe, run

from tfmcache.server import entries, residents
from tfmcache.server.database import PAGE_BYTES, TABLES
from tfmcache.server.messages import Delete, Inspect, Label, Learn, Predict
from tfmcache.serving.pool import StreamPool


def count(shard, table):
    return shard.store.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def late_labels(shard, rows):
    """Each label comes three rows late. Returns those that are still to come."""
    labels = []
    for x, y in rows:
        (answer,) = run(shard, [Predict(stream="s", features=x)])
        labels.append(Label(stream="s", id=answer["id"], label=y))
        if len(labels) > 3:
            run(shard, [labels.pop(0)])
    return labels


@pytest.mark.parametrize("every", [1, 7, None])
def test_a_crash_changes_no_answer(tmp_path, monkeypatch, every):
    monkeypatch.setattr(entries, "SNAPSHOT_PART_BYTES", 4096)
    shard, twin = open_shard(tmp_path / "a", snapshot_every=every), open_shard(tmp_path / "b")
    waiting = late_labels(shard, rows := examples(0, 20))
    run(twin, late_labels(twin, rows))
    assert count(shard, "log") == {1: 0, 7: 6, None: 37}[every]
    crash(shard)
    shard = open_shard(tmp_path / "a")
    assert [result["applied"] for result in run(shard, waiting)] == [True] * 3
    assert probe(shard)["probabilities"] == pytest.approx(probe(twin)["probabilities"], abs=1e-6)


def test_a_long_memory_comes_back_from_a_crash_with_its_tallies(tmp_path):
    rows = [({"x": f"user {number * 7 % 40}"}, number * 7 % 40 % 3 == 0) for number in range(300)]
    shard, pool = open_shard(tmp_path, budget=None, snapshot_every=200), StreamPool(device="cpu")
    run(shard, lessons("s", rows[:210]))
    run(shard, lessons("s", rows[210:]))
    assert count(shard, "snapshots") and count(shard, "log") >= 90
    crash(shard)
    shard = open_shard(tmp_path, budget=None)
    (answer,) = run(shard, [Predict(stream="s", features=rows[0][0])])
    pool.open(0)
    pool.learn([0] * len(rows), *zip(*rows, strict=True))
    assert answer["probabilities"] == pytest.approx([*pool.predict([0], [rows[0][0]])[0].values()], abs=1e-5)
    restored = shard.residents.pools["classification"]["s"].cache.memory.arrays()
    assert pool[0].cache.memory.learner.tallies.tokens.size
    np.testing.assert_equal(restored, pool[0].cache.memory.arrays())


def test_streams_in_lockstep_share_steps_but_refresh_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("tfmcache.server.turns.REFRESH_PERIOD", 2)
    monkeypatch.setattr("tfmcache.server.turns.SLICE_SECONDS", 60)
    shard, steps = open_shard(tmp_path), []
    learn = shard.residents.pools["classification"].learn
    monkeypatch.setattr(
        shard.residents.pools["classification"], "learn", lambda *args: (steps.append(args[0]), learn(*args))
    )
    for row in examples(0, 3):
        run(shard, [lesson for name in "abc" for lesson in lessons(name, [row])])
    assert list(map("".join, steps)) == ["abc", "a", "b", "c", "abc"]


@pytest.mark.parametrize("cache_bytes", [10**7, 10**8])
def test_snapshots_write_a_bounded_amount_for_each_row(cache_bytes):
    period = next(n for n in range(10**6) if residents.is_long(n, n * 200, cache_bytes))
    assert cache_bytes / period == pytest.approx(16 * 200)


def test_deleted_means_gone(tmp_path):
    shard, row = open_shard(tmp_path, snapshot_every=2), {"x": "confidential"}
    run(shard, [Learn(stream="patient", features=row, label="diagnosis", key=f"visit{i}") for i in range(3)])
    run(shard, [Predict(stream="patient", features=row), *lessons("s", examples(0, 3))])
    uid = shard.store.find("patient").uid
    (padded,) = shard.store.db.execute("SELECT content FROM secrets WHERE stream = ?", (uid,)).fetchone()
    assert run(shard, [Delete("patient")])[0]["status"] == 200
    left = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    for trace in (padded[PAGE_BYTES:], b"confidential", b"diagnosis", b"patient", b"visit"):
        assert trace not in left
    assert probe(shard)["probabilities"] == alone(examples(0, 3))
    run(shard, [Delete("s")])
    while shard.run({})[1].has_chores:
        pass
    assert {count(shard, table) for table in [*TABLES, "trash"]} == {0}


def test_a_delete_keeps_its_place_among_a_streams_operations(tmp_path):
    rows = examples(0, 3)
    results = run(open_shard(tmp_path), [*lessons("s", rows), Delete("s"), *lessons("s", rows[:1])])
    assert [result.get("learned") for result in results] == [1, 2, 3, None, 1]


@pytest.mark.parametrize(("rows", "snapshots"), [(10, 0), (residents.SHORT_LOG, 2)])
def test_idle_streams_leave_memory_and_come_back_whole(tmp_path, monkeypatch, rows, snapshots):
    monkeypatch.setattr(residents, "time", SimpleNamespace(monotonic=lambda: now))
    shard, rows = open_shard(tmp_path, idle_seconds=10), examples(0, rows)
    now = 0
    run(shard, lessons("s", rows) + lessons("busy", rows[:2]))
    now = 6
    probe(shard, "busy")
    now = 12
    shard.run({})
    assert [info["in_memory"] for info in run(shard, [Inspect("s"), Inspect("busy")])] == [False, True]
    assert (len(shard.residents.pools["classification"]), count(shard, "snapshots")) == (1, snapshots)
    assert probe(shard)["probabilities"] == alone(rows)


def test_memory_is_bounded_by_bytes_even_within_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(residents, "SHORT_LOG", 1)
    shard, data = open_shard(tmp_path), {str(seed): examples(seed, 3) for seed in range(8)}
    run(shard, [lesson for name, rows in data.items() for lesson in lessons(name, rows[:2])])
    pool, held = shard.residents.pools["classification"], []
    shard.residents.max_size, learn = 3 * min(r.size for r in shard.residents.streams.values()), pool.learn
    assert shard.run({})[1].gauges["resident_streams"] == 3
    monkeypatch.setattr(pool, "learn", lambda *args: (held.append(len(pool)), learn(*args)))
    run(shard, [lesson for name, rows in data.items() for lesson in lessons(name, rows[2:])])
    assert max(held) <= 5
    assert [probe(shard, name)["probabilities"] for name in data] == list(map(alone, data.values()))


@pytest.mark.parametrize("limit", ["pages", "file size"])
def test_a_full_disk_acknowledges_nothing_and_loses_nothing(tmp_path, limit):
    shard, rows = open_shard(tmp_path), examples(0, 12)
    run(shard, lessons("s", rows[:8]) + lessons("bystander", rows[:2]))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if limit == "pages":
            shard.store.db.execute("PRAGMA max_page_count = 1")  # no more than it has
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, before[1]))
        large = [Learn(stream=name, features={"x": "long" * 200_000}, label=1) for name in ("s", "new")]
        assert [result["status"] for result in run(shard, large)] == [503, 503]
        report = shard.run({})[1]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (
        report.write_error
        and report.gauges["streams"] == 2
        and "bystander" in shard.residents.pools["classification"]
    )
    assert probe(shard)["probabilities"] == alone(rows[:8])
    shard.store.db.execute("PRAGMA max_page_count = 100000")
    assert shard.run({})[1].write_error is None
    assert run(shard, lessons("s", rows[8:]))[-1]["learned"] == 12
    assert probe(shard)["probabilities"] == alone(rows)


def test_a_refused_label_leaves_its_row_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr("tfmcache.streams.labels.MAX_CLASSES", 2)
    shard = open_shard(tmp_path)
    *_, row = run(shard, [*lessons("s", [(PROBE, "a"), (PROBE, "b")]), Predict(stream="s", features=PROBE)])
    refused, learned = run(shard, [Label(stream="s", id=row["id"], label=label) for label in "ca"])
    assert refused["status"] == 422 and "at most 2 classes" in refused["detail"]
    assert learned == {"status": 200, "applied": True, "learned": 3}


def test_a_step_that_fails_fails_only_its_culprit(tmp_path, monkeypatch):
    shard, rows = open_shard(tmp_path), examples(0, 3)
    learn = shard.residents.pools["classification"].learn

    def fragile(names, *rest):
        learn(names, *rest)
        if "culprit" in names:
            raise MemoryError

    monkeypatch.setattr("tfmcache.server.turns.SLICE_SECONDS", 60)
    monkeypatch.setattr(shard.residents.pools["classification"], "learn", fragile)
    results = run(shard, lessons("s", rows) + lessons("culprit", rows[:1]))
    assert [result["status"] for result in results] == [200, 200, 200, 500]
    assert probe(shard)["probabilities"] == alone(rows) and list(shard.store) == ["s"]


def flip(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.fixture
def crashed(tmp_path):
    """Two streams with a snapshot, a log and a waiting row. The last commits are those of `hurt`."""
    shard = open_shard(tmp_path, snapshot_every=3)
    for name in ("sound", "hurt"):
        for operation in [*lessons(name, examples(0, 5)), Predict(stream=name, features=PROBE)]:
            run(shard, [operation])
    uid = shard.store.find("hurt").uid
    crash(shard)
    return tmp_path / "shard-0.sqlite", uid


def assert_only_hurt_fails(folder, **options):
    shard = open_shard(folder, **options)
    assert shard.run({})[1].damaged == ["hurt"]
    probe(shard, "sound")
    refused, learned = run(shard, lessons("hurt", examples(0, 1)) + lessons("sound", examples(0, 6)[5:]))
    assert refused["status"] == 500 and "'hurt' is damaged" in refused["detail"]
    assert learned["learned"] == 6 and "sound" in shard.residents.pools["classification"]
    assert probe(shard, "sound")["probabilities"] == alone(examples(0, 6))
    shard.close()

    shard = open_shard(folder)
    assert shard.run({})[1].damaged == ["hurt"]
    assert run(shard, [Delete("hurt"), *lessons("hurt", examples(0, 1))])[-1]["learned"] == 1
    report = shard.run({})[1]
    assert not report.damaged and not report.write_error


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("table", ["secrets", "profiles", "snapshots", "log", "rows"])
def test_an_altered_or_lost_entry_fails_only_its_stream(crashed, table, lost):
    path, uid = crashed
    db = sqlite3.connect(path, isolation_level=None)
    query = f"SELECT number, content FROM {table} WHERE stream = {uid} ORDER BY number DESC"
    number, content = db.execute(query).fetchall()[0]
    db.execute(f"DELETE FROM {table} WHERE stream = {uid} AND number = {number}")
    if not lost:
        db.execute(f"INSERT INTO {table} VALUES (?, ?, ?)", (uid, number, flip(content, len(content) - 20)))
    db.close()
    assert_only_hurt_fails(path.parent)


def test_commits_that_sqlite_silently_drops_are_missed(crashed):
    wal = crashed[0].with_suffix(".sqlite-wal")
    wal.write_bytes(flip(wal.read_bytes(), wal.stat().st_size - 8 * PAGE_BYTES))
    assert_only_hurt_fails(wal.parent)


def test_a_lost_write_ahead_log_names_every_stream_that_was_in_it(crashed):
    crashed[0].with_suffix(".sqlite-wal").unlink()
    assert open_shard(crashed[0].parent).run({})[1].damaged == ["sound", "hurt"]


@pytest.mark.parametrize("salvage", [False, True])
def test_a_blank_page_fails_only_its_stream(crashed, salvage):
    path, uid = crashed
    db = sqlite3.connect(path)
    (part,) = db.execute("SELECT content FROM snapshots WHERE stream = ? AND number = 1", (uid,)).fetchone()
    db.close()
    content = path.read_bytes()
    middle = max(content.find(part[start : start + 32]) for start in (len(part) // 2, len(part) // 2 + 40))
    page = middle // PAGE_BYTES * PAGE_BYTES
    path.write_bytes(content[:page] + bytes(PAGE_BYTES) + content[page + PAGE_BYTES :])
    assert_only_hurt_fails(path.parent, salvage=salvage)


@pytest.mark.parametrize(
    "harm", [lambda _: b"", lambda text: flip(text, len(text) - 3), lambda text: text[:-5]]
)
def test_a_damaged_ledger_harms_no_stream(crashed, harm, caplog):
    ledger = crashed[0].with_suffix(".ledger")
    ledger.write_bytes(left := harm(ledger.read_bytes()))
    shard = open_shard(ledger.parent)
    assert ("shard-0.ledger was lost" in caplog.text) == (not left)
    assert [info["learned"] for info in shard.page("", 10)] == [5, 5]
