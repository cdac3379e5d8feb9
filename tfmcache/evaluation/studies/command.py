"""python study.py NAME [key=value ...]"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from omegaconf import OmegaConf

from tfmcache.errors import InputError
from tfmcache.evaluation.reports import write_reports
from tfmcache.evaluation.studies.config import Study, load_study
from tfmcache.evaluation.studies.run import StreamGrid

REQUIREMENTS = {
    "capymoa": "tfmcache[capymoa]",
    "samlb": "tfmcache[automl]",
    **dict.fromkeys(("scipy", "sklearn", "statsmodels"), "tfmcache[study]"),
    "tabicl": "tabicl",
    "tabpfn": "tabpfn",
    "tabfm": "tabfm[pytorch]",
}
DOCS_FOLDERS = {".md": "results", ".png": "figures"}


def run_study(study: Study, name: str) -> pd.DataFrame:
    """Write the config, the tidy table and the reports to OUT/NAME, and return the table."""
    table = StreamGrid(study).table()
    folder = Path(study.out, name)
    folder.mkdir(exist_ok=True)
    OmegaConf.save(study, folder / "config.yaml")
    table.to_csv(folder / "results.csv", index=False)
    written = write_reports(table, study.reports or {}, folder)
    if study.docs:
        for path in written:
            target = Path(study.docs, DOCS_FOLDERS[path.suffix])
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    print(f"\nresults and figures: {folder}")
    return table


def main(configs: Path, arguments: Sequence[str] | None = None) -> None:
    known = {path.stem: path for path in sorted(configs.glob("*.yaml"))}
    parser = argparse.ArgumentParser(description="Run a stream study; finished cells are kept and reused.")
    parser.add_argument("study", help=f"a YAML file, or one of {', '.join(known)}")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as data=FOLDER limit=5000")
    parsed = parser.parse_args(arguments)
    path = known.get(parsed.study, Path(parsed.study))
    try:
        if not path.is_file():
            raise InputError(f"no study {parsed.study!r}; give a YAML file or one of {', '.join(known)}")
        run_study(load_study(path, parsed.overrides), path.stem)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in REQUIREMENTS:
            raise
        sys.exit(f"error: this study needs {error.name}: install {REQUIREMENTS[error.name]}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes after the last finished cell")
