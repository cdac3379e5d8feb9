from contextlib import contextmanager
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from server_helpers import BUDGET, PROBE, alone, examples

from tfmcache.cli import main
from tfmcache.server import dispatcher, messages
from tfmcache.server.app import create_app
from tfmcache.server.settings import MAX_BODY_BYTES, Settings


@contextmanager
def started(folder, token=None, **options):
    shards = dispatcher.local_shards(Settings(folder, budget=BUDGET, device="cpu", **options))
    with TestClient(create_app(dispatcher.Dispatcher(shards), token), "http://127.0.0.1:8000") as client:
        yield client


@pytest.fixture
def client(tmp_path):
    with started(tmp_path, shards=2) as client:
        yield client


def post(client, op, stream="s", status=200, **fields):
    response = client.post(f"/{op}", json={"stream": stream, **fields})
    assert response.status_code == status, response.text
    return response.json()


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
    assert answer.probabilities == alone([rows[2], rows[0], rows[1]], gap=1)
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
    text = client.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    counts = {(s.labels["op"], s.labels["status"]): s.value for s in samples if "operations_total" in s.name}
    assert counts == {("learn", "200"): 1, ("label", "404"): 1}
    assert sum(s.value for s in samples if s.name == "tfmcache_resident_streams") == 1
    assert "private" not in text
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


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--host=0.0.0.0", "TFMCACHE_TOKEN"), ("--host=", "TFMCACHE_TOKEN"), ("--shards=0", "at least 1")],
)
def test_the_command_refuses_before_it_listens(tmp_path, monkeypatch, capsys, option, cause):
    monkeypatch.setenv("TFMCACHE_TOKEN", "")
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it opened a port"))
    assert main(["serve", "--data", str(tmp_path), option]) == 1
    assert cause in capsys.readouterr().err
