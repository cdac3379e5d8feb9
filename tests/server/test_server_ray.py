import os
import subprocess
import sys
import time

import psutil
import pytest
from server_helpers import PROBE, alone, examples, served

from tfmcache.errors import InputError
from tfmcache.server.settings import Settings
from tfmcache.serving.export import cache_folder

actors = pytest.importorskip("tfmcache.server.actors", exc_type=ModuleNotFoundError)

HEAD = """
import ray, sys
context = ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80 * 2**20)
print("address", context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    """A Ray instance that stays on loopback: its process, its address, and the environment to join it."""
    # Even with reporting off, Ray asks the clouds' metadata addresses where it runs unless this file exists.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "HOME": str(tmp_path),
        "TFMCACHE_CACHE": str(cache_folder()),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=os.environ | env, **pipes) as head:
        address = next(line for line in head.stdout if line.startswith("address")).split()[1]
        assert address.startswith("127.0.0.1:")
        yield psutil.Process(head.pid), address, env


def test_a_killed_actor_comes_back_with_its_streams(tmp_path, cluster):
    head, address, env = cluster
    data = {name: examples(seed, 10) for seed, name in enumerate("abde")}
    with served(tmp_path / "data", "--ray", address, "--shards=2", "--snapshot-every=6", env=env) as (
        _,
        client,
    ):

        def post(op, stream, **fields):
            for _ in range(600):
                if (response := client.post(f"/{op}", json={"stream": stream, **fields})).status_code != 503:
                    break
                time.sleep(0.2)
            return response.raise_for_status().json()

        ids = {}
        for name, rows in data.items():
            for x, y in rows[:-1]:
                post("learn", name, features=x, label=y)
            ids[name] = post("predict", name, features=rows[-1][0])["id"]
        assert 'tfmcache_streams{shard="1"} 2.0' in client.get("/metrics").text

        family = head.children(recursive=True)
        listening = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
        (actor,) = [p for p in family if any(f.path.endswith("shard-1.sqlite") for f in p.open_files())]
        actor.kill()

        for name, rows in data.items():
            assert post("label", name, id=ids[name], label=rows[-1][1])["learned"] == 10
            assert post("predict", name, features=PROBE)["probabilities"] == alone(rows)
        assert [stream["name"] for stream in client.get("/streams").json()["streams"]] == list(data)
        assert client.get("/health").status_code == 200


def test_an_actor_refuses_a_folder_that_is_not_the_servers(tmp_path):
    with pytest.raises(InputError, match="every Ray node"):
        actors.ShardActor(Settings(tmp_path), 0, b"the server's").call("run", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shards", "gpus", "share"), [(2, 4, 1), (4, 2, 0.5), (5, 2, 0.3333), (6, 1, 0.1666)]
)
def test_actors_share_the_gpus_there_are(monkeypatch, shards, gpus, share):
    monkeypatch.setattr("ray.available_resources", lambda: {"GPU": float(gpus)})
    assert actors.gpu_share(Settings(device="cuda", shards=shards)) == share


@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "has none"), ("cuda:1", "Ray picks"), ("tpu", "cpu or cuda")]
)
def test_a_device_that_no_actor_could_get_is_refused(monkeypatch, device, cause):
    monkeypatch.setattr("ray.available_resources", lambda: {"CPU": 1.0})
    with pytest.raises(InputError, match=cause):
        actors.gpu_share(Settings(device=device))


def test_the_server_starts_no_cluster_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_: pytest.fail("it started Ray"))
    with pytest.raises(InputError, match="running cluster"):
        actors.ray_shards(Settings(tmp_path), "local")
