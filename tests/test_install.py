import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from tfmcache.cli import run_command

ROOT = Path(__file__).parents[1]
TINY = "steps=2 window=8 rows=16 batch=1 prior.max_columns=2 validation_streams=1 wandb_project=null"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_command_runs_outside_the_checkout(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", *offline, "--no-compile", "--target", site, requirement], check=True)
    for folder in ("checkpoints", "configs"):
        assert files(site / "tfmcache" / folder) == files(ROOT / folder)

    def run(line):
        command = [sys.executable, site / "bin" / "tfmcache", *line.split()]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})

    rows = "".join(f"{n * n % 11},{n * n % 11 > 4}\n" for n in range(200))
    (tmp_path / "stream.csv").write_text(f"x,y\n{rows}")
    scores = json.loads(run("evaluate stream.csv --json"))
    assert scores["scored"] == 100 and scores["accuracy"] > 0.95
    if source == "wheel":  # pip builds the same wheel from a git URL
        run(f"train config=nanotabpfn {TINY} out=tiny")
        run("bench --checkpoint tiny/model.safetensors --budgets 8,16 --rows 4 --laps 0 --json bench.json")
        report = json.loads((tmp_path / "bench.json").read_text())
        assert report["model"] == {"family": "nanotabpfn", "mask": "sliding", "window": 8}


@pytest.mark.parametrize(
    ("command", "arguments", "missing", "advice"),
    [
        ("server.command", "--port=0", "uvicorn", "tfmcache[serve]"),
        ("evaluation.sweeps.dashboard", "team", "wandb_workspaces", "tfmcache[dashboard]"),
        ("evaluation.studies", "peers streams=sine learners=asml limit=9", "samlb", "tfmcache[automl]"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys, command, arguments, missing, advice):
    def find_spec(name, *_):
        if name == missing:
            raise ModuleNotFoundError(name=name)

    for name in [name for name in sys.modules if name.startswith(missing)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    monkeypatch.chdir(tmp_path)
    assert run_command(import_module(f"tfmcache.{command}").main, arguments.split()) == 1
    assert capsys.readouterr().err == f"tfmcache: error: this needs {missing}: install {advice}\n"


def test_a_failed_import_shows_its_cause(monkeypatch):
    monkeypatch.delitem(sys.modules, "tfmcache.classifier", raising=False)
    monkeypatch.setitem(sys.modules, "river", SimpleNamespace(base=SimpleNamespace()))
    with pytest.raises(ImportError, match="has no attribute") as failure:
        from tfmcache import StreamClassifier  # noqa: F401
    assert isinstance(failure.value.__cause__, AttributeError)
