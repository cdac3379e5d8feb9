import json
import re
import runpy
import socket
from pathlib import Path

import httpx
from server_helpers import open_shard, served, settings

from tfmcache.server.command import serve

ROOT = Path(__file__).parents[2]


def test_the_documented_example_and_a_stop_that_no_client_can_hold_up(tmp_path, capsys, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "tfmcache-data").mkdir(0o755)
    with (
        served(folder) as (process, client),
        socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled,
    ):
        head = f"Authorization: {client.headers['Authorization']}\r\nContent-Length: 99"
        stalled.sendall(f"POST /learn HTTP/1.1\r\nHost: 127.0.0.1\r\n{head}\r\n\r\n{{".encode())
        exec(example.replace("http://127.0.0.1:8000", str(client.base_url)), {})
        assert httpx.get(client.base_url.join("/streams"), trust_env=False).status_code == 401
        assert {file.stat().st_mode & 0o077 for file in folder.iterdir()} == {0}
        process.terminate()
        process.wait(60)
    assert capsys.readouterr().out == "large\n"
    store = open_shard(folder).store
    profile = store.find("shop")
    assert profile.learned == 72 and store.entries.read_snapshot(profile.uid)[1] == profile.logged


def test_connections_send_without_delay(tmp_path, monkeypatch):
    flags = []

    def accept_one(_, listeners):
        with socket.create_connection(listeners[0].getsockname()), listeners[0].accept()[0] as accepted:
            flags.append(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))

    monkeypatch.delenv("TFMCACHE_TOKEN", raising=False)
    monkeypatch.setattr("uvicorn.Server.run", accept_one)
    serve(settings(tmp_path), "127.0.0.1", 0, True, None)
    assert flags[0] and not (tmp_path / "token").exists()


def test_concurrent_clients_and_a_kill_under_load(tmp_path):
    out = tmp_path / "figures.json"
    runpy.run_path(str(ROOT / "benchmarks/server.py"))["main"](
        f"--toy --parts load kills --out {out}".split()
    )
    figures = json.loads(out.read_text())
    for form in ("singles", "batches"):
        assert figures["load"][form]["largest_difference_from_alone"] < 1e-4
    kills, labels = figures["kills"], figures["kills"]["labels"]
    assert labels["learned"] == labels["acknowledged"] > 0 == labels["lost"] == kills["ids_reused"]
    assert kills["largest_difference_from_unkilled"] < 1e-4
