"""The README's first screen and the manual's examples run as they are printed."""

import doctest
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import tfmcache.classifier
from tfmcache.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = ["README.md", "docs/python.md", "docs/models.md", "docs/training.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(program):
    lines = [
        shlex.split(line, comments=True) for block in blocks(README, "sh") for line in block.splitlines()
    ]
    return [line[1:] for line in lines if line and line[0] == program]


EXAMPLES = {
    f"{page}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks((ROOT / page).read_text(), "python"))
}


@pytest.mark.parametrize("code", EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs_and_its_assertions_hold(code, tmp_path, monkeypatch):
    assert "assert " in code
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_the_examples_in_prompts():
    results = [doctest.testmod(tfmcache.classifier), doctest.testfile(str(ROOT / "docs/values.md"), False)]
    assert all(result.attempted and not result.failed for result in results)


def test_the_readme_names_real_make_targets():
    assert ["test"] in commands("make")
    for arguments in commands("make"):
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)


def test_the_readme_scores_a_file(tmp_path, monkeypatch, capsys):
    (arguments,) = [line for line in commands("tfmcache") if line[0] == "evaluate"]
    monkeypatch.chdir(tmp_path)
    Path(arguments[1]).write_text("x,y\n" + "".join(f"{n % 7},{n % 7 > 2}\n" for n in range(150)))
    assert main(arguments) == 0
    assert "150 rows read, 50 scored" in capsys.readouterr().out


def test_every_link_leads_to_a_file():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "checkpoints/README.md"]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
