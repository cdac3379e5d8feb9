import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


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
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)
    assert (site / "tfmcache" / "checkpoints" / "default.safetensors").exists()

    (tmp_path / "stream.csv").write_text(
        "x,y\n" + "".join(f"{n * n % 11},{n * n % 11 > 4}\n" for n in range(200))
    )
    command = [sys.executable, site / "bin" / "tfmcache", "evaluate", "stream.csv", "--json"]
    scores = json.loads(
        subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    )
    assert scores["scored"] == 100 and scores["accuracy"] > 0.95
