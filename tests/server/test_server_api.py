import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from server_helpers import BUDGET, PROBE, alone, examples, post, started

from tfmcache.cli import main
from tfmcache.errors import InputError
from tfmcache.server import dispatcher, guard, messages, profile
from tfmcache.server.settings import MAX_BODY_BYTES
from tfmcache.serving.pool import StreamPool


@pytest.fixture
def client(tmp_path):
    with started(tmp_path, shards=2) as client:
        yield client


def metrics(client, **options):
    families = text_string_to_metric_families(client.get("/metrics", **options).text)
    return {
        (s.name.removeprefix("tfmcache_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


def health_becomes(client, status):
    for _ in range(400):
        if (response := client.get("/health")).status_code == status:
            return response.json()
        time.sleep(0.05)
    pytest.fail(f"/health stayed at {response.status_code}")


def test_labels_arrive_in_any_order_and_count_once(client):
    rows = examples(1, 4)
    answers = [post(client, "predict", features=x) for x, _ in rows]
    assert [(a["prediction"], a["probabilities"], a["gap"]) for a in answers] == [
        (None, [], i) for i in range(4)
    ]
    for index, applied in [(2, True), (0, True), (2, False), (1, True)]:
        assert post(client, "label", id=answers[index]["id"], label=rows[index][1])["applied"] is applied
    assert (
        "already learned" in post(client, "label", status=409, id=answers[0]["id"], label="other")["detail"]
    )

    answer = messages.Prediction(**post(client, "predict", features=PROBE))
    assert answer.gap == 1
    pool = StreamPool(budget=BUDGET, device="cpu")
    pool.open(0)
    pool.predict([0] * 4, [x for x, _ in rows], range(4))
    pool.learn([0] * 3, *zip(rows[2], rows[0], rows[1], strict=True))
    assert answer.probabilities == pytest.approx(list(pool.predict([0], [PROBE], [1])[0].values()), abs=1e-5)
    info = messages.StreamInfo(**client.get("/streams/s").json())
    assert (info.predicted, info.learned, info.waiting, info.columns) == (5, 3, 2, 1)


def test_the_gap_ignores_side_queries_and_restarts_at_a_learned_row(client):
    assert post(client, "predict", features=PROBE, keep=False)["id"] is None
    assert client.get("/streams/s").status_code == 404
    options = [{}, {"keep": False}, {"keep": False, "gap": 7}, {}]
    assert [post(client, "predict", features=PROBE, **o)["gap"] for o in options] == [0, 1, 7, 1]
    post(client, "learn", features=PROBE, label="a")
    assert post(client, "predict", features=PROBE)["gap"] == 0


@pytest.mark.parametrize("labels", [[1, "1"], [False, 2.5], [0, "ü"]])
def test_labels_keep_their_types(client, labels):
    for label in labels:
        row = post(client, "predict", features=PROBE)
        assert [post(client, "label", id=row["id"], label=label)["applied"] for _ in "12"] == [True, False]
    assert repr(post(client, "predict", features=PROBE)["classes"]) == repr(labels)


def test_an_id_belongs_to_one_row_of_one_stream(client):
    old, foreign = (post(client, "predict", name, features=PROBE)["id"] for name in ("s", "other"))
    assert client.delete("/streams/s").json() == {"deleted": "s"}
    post(client, "label", status=404, id=old, label="a")
    new = post(client, "predict", features=PROBE)["id"]
    for wrong in (old, foreign, new + "0", new + "9" * 40, "1", ""):
        post(client, "label", status=404, id=wrong, label="a")
    assert post(client, "label", id=new, label="a") == {"applied": True, "learned": 1}


def test_a_batch_keeps_order_and_a_failure_stays_alone(client):
    data = {str(seed): examples(seed, 20) for seed in range(3)}
    operations = [{"op": "label", "stream": "0", "id": "1", "label": "up"}]
    for name, rows in data.items():
        operations += [{"op": "learn", "stream": name, "features": x, "label": y} for x, y in rows]
        operations.append({"op": "predict", "stream": name, "features": PROBE})
    answer = client.post("/batch", json={"operations": operations}).json()
    assert (answer["failed"], answer["results"][0]["status"]) == (1, 404)
    assert [r["probabilities"] for r in answer["results"] if "id" in r] == list(map(alone, data.values()))


def test_names_stay_text_and_list_in_pages(client, tmp_path):
    names = [
        "../../up",
        "/abs",
        "a/b/",
        "a",
        "A",
        "x'); DROP TABLE streams;--",
        "<b>é😀",
        "50% ?#",
        "n" * 200,
    ]
    for name in names:
        post(client, "predict", name, features=PROBE)
        assert client.get("/streams/" + quote(name, safe="")).json()["name"] == name
    assert client.delete("/streams/a%0A").status_code in (404, 422)
    listed, after = [], ""
    while after is not None:
        page = messages.StreamPage(**client.get("/streams", params={"after": after, "limit": 4}).json())
        listed, after = listed + [stream.name for stream in page.streams], page.next
    assert listed == sorted(names)
    assert all(path.name.startswith("shard-") for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"stream": "s", "features": {"x": 1}', "Invalid JSON"),
        ("[" * 10_000, "Invalid JSON"),
        ('{"stream": "\\ud800", "features": {}, "label": 1}', "Invalid JSON"),
        ('{"stream": "", "features": {}, "label": 1}', "stream"),
        ('{"stream": "a\\n", "features": {}, "label": 1}', "control"),
        ('{"stream": "s", "features": [1], "label": 1}', "features"),
        ('{"stream": "s", "features": {"x": [1]}, "label": 1}', "'x' holds several values"),
        ('{"stream": "s", "features": {}}', "label"),
        ('{"stream": "s", "features": {}, "label": 1, "weight": 2}', "weight"),
        *[
            (f'{{"stream": "s", "features": {{}}, "label": {y}}}', "a label is")
            for y in ("null", "NaN", '""', "[]")
        ],
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_is_named_and_changes_nothing(client, body, cause):
    response = client.post("/learn", content=body)
    assert response.status_code == 422 and cause in response.json()["detail"]
    assert client.get("/streams").json()["streams"] == []


def test_odd_values_survive_the_store(client):
    values = [
        "NaN",
        "-Infinity",
        "1e999",
        "1e300",
        "9" * 400,
        "null",
        "true",
        '"n/a"',
        "0.1234567890123456789",
    ]
    for index, value in enumerate(values):
        row = client.post("/predict", content=f'{{"stream": "s", "features": {{"x": {value}}}}}').json()
        assert post(client, "label", id=row["id"], label=index % 2)["applied"]
    assert sum(post(client, "predict", features=PROBE)["probabilities"]) == pytest.approx(1)


def test_limits_are_stated(tmp_path, monkeypatch):
    with started(tmp_path, max_streams=1, max_waiting=2) as client:
        large = b" " * (MAX_BODY_BYTES + 1)
        for content in (large, iter([large])):  # with a declared length, and without
            response = client.post("/predict", content=content)
            assert response.status_code == 413 and f"{MAX_BODY_BYTES:,}" in response.json()["detail"]
        wide = {f"x{i}": 1 for i in range(1001)}
        assert "1000" in post(client, "predict", status=422, features=wide)["detail"]
        many = [{"op": "predict", "stream": "s", "features": PROBE}] * 1001
        assert "1000" in client.post("/batch", json={"operations": many}).json()["detail"]
        dates = {f"x{i}": "2024-01-01" for i in range(251)}  # four columns each
        assert "1,000" in post(client, "learn", "refused", status=422, features=dates, label=1)["detail"]
        assert "1,000" in post(client, "predict", "refused", status=422, features=dates)["detail"]

        ids = [post(client, "predict", features=PROBE)["id"] for _ in range(3)]
        assert "--max-streams" in post(client, "predict", "more", status=507, features=PROBE)["detail"]
        assert "--max-waiting" in post(client, "label", status=410, id=ids[0], label=1)["detail"]
        post(client, "label", id=ids[1], label=1)
        post(client, "predict", features=PROBE)
        info = client.get("/streams/s").json()
        assert (info["waiting"], info["expired"], info["learned"]) == (2, 1, 1)
        client.delete("/streams/s")
        post(client, "predict", "more", features=PROBE)

        monkeypatch.setattr(dispatcher, "MAX_QUEUED", 0)
        assert "queued" in post(client, "predict", "more", status=429, features=PROBE)["detail"]


def test_health_metrics_and_openapi(client):
    post(client, "learn", "private", features=PROBE, label=1)
    post(client, "label", "private", status=404, id="1", label=1)
    assert client.get("/health").json() == {"status": "ok"}
    post(client, "learn", "private", status=422)
    client.post("/learn", content=b" " * (MAX_BODY_BYTES + 1))
    client.get("/streams", headers={"Origin": "null"})
    found = metrics(client)
    assert found["operations_total", "learn", "200"] == found["operations_total", "label", "404"] == 1
    assert [found["requests_total", status] for status in ("403", "404", "413", "422")] == [1] * 4
    assert found["resident_streams", "0"] + found["resident_streams", "1"] == 1
    assert "private" not in str(found)
    assert client.get("/docs").status_code == 200
    assert "requestBody" in client.get("/openapi.json").json()["paths"]["/predict"]["post"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_web_pages_cannot_use_a_server_without_a_token(client, headers, status):
    response = client.post("/predict", json={"stream": "s", "features": PROBE}, headers=headers)
    assert response.status_code == status
    assert len(client.get("/streams").json()["streams"]) == (status == 200)


def test_a_token_guards_all_that_tells_of_streams(tmp_path):
    with started(tmp_path, token="secret") as client:
        for path in ("/streams", "/metrics"):
            given = ["", "secret", "Bearer ", "Bearer secre", "Bearer secret"]
            found = [client.get(path, headers={"Authorization": g, "Host": "a.example"}) for g in given]
            assert [response.status_code for response in found] == [401] * 4 + [200]
        post(client, "learn", status=401, features=PROBE, label=1)
        assert client.get("/health").status_code == client.get("/openapi.json").status_code == 200
        assert metrics(client, headers={"Authorization": "Bearer secret"})["requests_total", "401"] == 9


def test_the_folders_token_is_private_kept_and_stripped(tmp_path):
    path = tmp_path / "token"
    token = guard.folder_token(path)
    assert len(token) >= 32 and path.stat().st_mode & 0o077 == 0
    path.write_text(f" {token}\r\n")
    path.chmod(0o644)
    assert guard.folder_token(path) == token and path.stat().st_mode & 0o077 == 0
    path.write_text("\n")
    assert guard.folder_token(path) not in ("", token)
    with pytest.raises(InputError, match="one line"):
        guard.clean_token("two\nlines", "the token")


@pytest.mark.parametrize(
    ("options", "token", "cause"),
    [
        ("--no-token --host=0.0.0.0", "", "other machines"),
        ("--no-token --host=", " \n", "other machines"),
        ("--no-token", "secret", "would ignore it"),
        ("--shards=0", "", "at least 1"),
    ],
)
def test_the_command_refuses_before_it_listens(tmp_path, monkeypatch, capsys, options, token, cause):
    monkeypatch.setenv("TFMCACHE_TOKEN", token)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it opened a port"))
    assert main(["serve", "--data", str(tmp_path), *options.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_key_makes_learning_safe_to_repeat(tmp_path):
    row = {"features": {"x": 1, "z": "a"}, "label": "up"}
    with started(tmp_path, max_waiting=2) as client:
        twice = [{"op": "learn", "stream": "s", "key": "first", **row}] * 2
        results = client.post("/batch", json={"operations": twice}).json()["results"]
        assert [(result["applied"], result["learned"]) for result in results] == [(True, 1), (False, 1)]
    with started(tmp_path, max_waiting=2) as client:
        assert not post(client, "learn", key="first", features={"z": "a", "x": 1}, label="up")["applied"]
        post(client, "learn", status=409, key="first", **row | {"label": "down"})
        assert post(client, "learn", "other", key="first", **row)["applied"]
        keys = ["second", "first", "third", "second", "first"]  # a stream keeps its newest two
        assert [post(client, "learn", key=k, **row)["applied"] for k in keys] == [
            True,
            False,
            True,
            False,
            True,
        ]


def test_a_row_with_an_id_can_always_take_its_label(client, monkeypatch):
    for module in ("streams.values", "server.turns"):
        monkeypatch.setattr(f"tfmcache.{module}.MAX_COLUMNS", 3)
    first, second = (post(client, "predict", features={"x": 1, f"{p}1": 1, f"{p}2": 1}) for p in "ab")
    assert post(client, "label", id=first["id"], label=0) == {"applied": True, "learned": 1}
    assert post(client, "label", id=second["id"], label=1) == {"applied": True, "learned": 2, "left_out": 2}
    post(client, "predict", status=422, features={"c": 1})


def test_recent_scores_are_those_of_the_answers_given(client, monkeypatch):
    monkeypatch.setattr(profile, "BLOCK_ROWS", 3)
    rows, waiting, known, scores = examples(3, 17), [], [], []
    for x, y in rows:  # each label comes two rows late
        answer = post(client, "predict", features=x)
        if known:
            loss = -math.log(dict(zip(answer["classes"], answer["probabilities"], strict=True)).get(y, 1e-15))
            scores.append([answer["prediction"] == y, known[-1] == y, max(known, key=known.count) == y, loss])
        waiting.append((answer["id"], y))
        if len(waiting) > 2:
            row_id, label = waiting.pop(0)
            post(client, "label", id=row_id, label=label)
            known.append(label)
    for row_id, label in waiting:
        post(client, "label", id=row_id, label=label)
    post(client, "predict", features={"renamed": 1, "other": 2})
    post(client, "predict", features={"ignored": 1}, keep=False)
    post(client, "learn", features={"x": None}, label="up")

    recent = messages.RecentClasses(**client.get("/streams/s").json()["recent"])
    assert (len(scores), recent.scored) == (14, 11)
    means = [sum(column) / 11 for column in zip(*scores[-11:], strict=True)]
    assert [recent.accuracy, recent.no_change, recent.majority, recent.log_loss] == pytest.approx(means)
    assert (recent.rows, recent.features, recent.unknown, recent.missing) == (10, 11, 2, 2)
    found, names = metrics(client), [f"{field}_total" for field in profile.Hits._fields]
    assert [found[name,] for name in names] == pytest.approx([14, *map(sum, zip(*scores, strict=True))])
    assert found["unknown_features_total",] == found["missing_features_total",] == 2


def test_a_regression_stream_answers_with_quantiles_beside_one_of_classes(client):
    pool, errors, levels = StreamPool("regressor", BUDGET, "cpu"), [], [0.95, 0.05]
    pool.open(0)
    for (x, label), y in zip(examples(0, 12), targets := [1e6 + n * n / 7 for n in range(12)], strict=True):
        asked = [{"stream": "n", "task": "regression", "levels": levels}, {"stream": "c"}]
        batch = [{"op": "predict", "features": x, **own} for own in asked]
        number, kind = client.post("/batch", json={"operations": batch}).json()["results"]
        if (forecast := pool.predict([0], [x], [0])[0]) is not None:
            expected = [forecast.mean, *forecast.quantiles(levels)]
            assert [number["prediction"], *number["quantiles"]] == pytest.approx(expected, abs=1e-3)
            errors.append([abs(forecast.mean - y), expected[2] <= y <= expected[1]])
        assert "finite" in post(client, "label", "n", status=422, id=number["id"], label="high")["detail"]
        assert [post(client, "label", "n", id=number["id"], label=v)["applied"] for v in (str(y), y)] == [
            1,
            0,
        ]
        post(client, "label", "c", id=kind["id"], label=label)
        pool.learn([0], [x], [y])
    recent = messages.StreamInfo(**client.get("/streams/n").json()).recent
    assert [recent.mae, recent.coverage] == pytest.approx(np.mean(errors, 0), abs=1e-3)
    assert recent.last_target_mae == pytest.approx(np.diff(targets).mean())
    assert metrics(client)["forecast_rows_total",] == 11
    assert messages.Forecast(**post(client, "predict", "n", features=PROBE)).levels == [0.05, 0.5, 0.95]
    post(client, "predict", "n", status=422, features=PROBE, levels=[1])
    post(client, "predict", "c", status=422, features=PROBE, levels=[0.5])
    post(client, "learn", "c", status=409, features=PROBE, label=1.5, task="regression")


def test_fractions_that_keep_coming_are_no_classes(client):
    rows = [{"op": "learn", "stream": "s", "features": PROBE, "label": n + 0.123} for n in range(12)]
    assert "'regression'" in client.post("/batch", json={"operations": rows}).json()["results"][-1]["detail"]


@pytest.mark.parametrize("heavy", ["one stream", "many streams", "replay"])
def test_heavy_work_lets_others_through(tmp_path, monkeypatch, heavy):
    monkeypatch.setattr("tfmcache.server.turns.SLICE_SECONDS", 0)
    names = [f"heavy{i if heavy == 'many streams' else ''}" for i in range(12)]
    batch = [{"op": "learn", "stream": name, "features": PROBE, "label": 1} for name in names]
    if heavy == "replay":
        with started(tmp_path) as client:
            client.post("/batch", json={"operations": batch})
        batch = batch[:1]
    seen, learn, begun, queued = [], StreamPool.learn, threading.Event(), threading.Event()

    def held(pool, names, *rest):
        seen.extend(names)
        begun.set()
        assert queued.wait(20)
        learn(pool, names, *rest)

    monkeypatch.setattr(StreamPool, "learn", held)
    with started(tmp_path) as client, ThreadPoolExecutor() as threads:
        answer = threads.submit(client.post, "/batch", json={"operations": batch})
        assert begun.wait(20)
        assert client.get("/health").status_code == client.get("/metrics").status_code == 200
        add = dispatcher.ShardQueue.add
        monkeypatch.setattr(dispatcher.ShardQueue, "add", lambda *args: (add(*args), queued.set()))
        post(client, "learn", "light", features=PROBE, label=1)
        assert answer.result().json()["failed"] == 0
    assert seen.index("light") <= 2 and len(seen) >= 13


def test_health_tells_of_a_full_disk_and_of_its_end(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
        assert "full" in health_becomes(client, 503)["detail"]
    assert health_becomes(client, 200) == {"status": "ok"}


def test_damage_is_named_only_to_holders_of_the_token(tmp_path):
    with started(tmp_path) as client:
        post(client, "learn", "sound", features=PROBE, label=1)
        post(client, "learn", "hurt", features=PROBE, label=1)
    older = (tmp_path / "shard-0.sqlite").read_bytes()
    with started(tmp_path) as client:
        post(client, "learn", "hurt", features=PROBE, label=0)
    (tmp_path / "shard-0.sqlite").write_bytes(older)
    with started(tmp_path, token="secret") as client:
        assert (answer := client.get("/health")).status_code == 503 and "hurt" not in answer.text
        client.headers["Authorization"] = "Bearer secret"
        assert client.get("/health").json()["damaged"] == ["hurt"]
        hurt, sound = messages.StreamPage(**client.get("/streams").json()).streams
        assert "lost" in hurt.damage and sound.learned == 1
        assert "'hurt' is damaged" in post(client, "predict", "hurt", status=500, features=PROBE)["detail"]
        client.delete("/streams/hurt")
        assert client.get("/health").status_code == 200
