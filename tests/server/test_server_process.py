import json
import re
import runpy
import sys
from pathlib import Path

from server_helpers import BUDGET, served

from tfmcache.server.settings import Settings
from tfmcache.server.shard import Shard

ROOT = Path(__file__).parents[2]


def test_the_documented_example_and_a_clean_stop(tmp_path, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/server.md").read_text(), re.DOTALL)[1]
    with served(tmp_path / "data") as (process, client):
        exec(example.replace("http://127.0.0.1:8000", str(client.base_url)), {})
        process.terminate()
        process.wait(60)
    assert capsys.readouterr().out == "large\n"
    assert (tmp_path / "data").stat().st_mode & 0o077 == 0
    store = Shard(Settings(tmp_path / "data", budget=BUDGET)).store
    record = store.find("shop")
    assert record.learned == 72 and store.read_snapshot(record.key) and not list(store.read_log(record.key))


def test_concurrent_clients_and_a_kill_under_load(tmp_path, monkeypatch):
    out = tmp_path / "figures.json"
    monkeypatch.setattr(sys, "argv", ["bench", "--toy", "--parts", "load", "kills", "--out", str(out)])
    runpy.run_path(str(ROOT / "benchmarks/server_bench.py"), run_name="__main__")
    figures = json.loads(out.read_text())
    for form in ("singles", "batches"):
        assert figures["load"][form]["largest_difference_from_alone"] < 1e-4
    kills = figures["kills"]
    assert kills["labels_learned"] == kills["labels_acknowledged"] > 0
    assert kills["labels_lost"] == kills["ids_reused"] == 0
    assert kills["largest_difference_from_unkilled"] < 1e-4
