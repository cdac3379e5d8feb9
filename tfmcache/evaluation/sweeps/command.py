"""python sweep.py NAME [key=value ...]"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tfmcache.errors import InputError
from tfmcache.evaluation.sweeps.files import load_sweep
from tfmcache.evaluation.sweeps.local import run_sweeps
from tfmcache.evaluation.sweeps.report import write_report
from tfmcache.overrides import unknown


def main(configs: Path, arguments: Sequence[str] | None = None) -> None:
    known = sorted({path.name.partition(".")[0] for path in configs.glob("*.yaml")})
    parser = argparse.ArgumentParser(
        description="Run a wandb sweep here, offline; finished cells are reused."
    )
    parser.add_argument("sweep", help=f"a sweep file, or one of {', '.join(known)}")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as steps=20000 'seed=[0,1,2]'"
    )
    parser.add_argument("--out", type=Path, default="runs/sweeps", help="(default: %(default)s)")
    options = parser.parse_intermixed_args(arguments)
    name = Path(options.sweep).stem
    os.environ.update(WANDB_MODE="offline", WANDB_RUN_GROUP=name, WANDB_SILENT="true")
    try:
        if Path(options.sweep).is_file():
            paths = [Path(options.sweep)]
        elif options.sweep in known:  # NAME.PART.yaml holds cells that do not fit the grid of NAME.yaml
            paths = [configs / f"{name}.yaml", *sorted(configs.glob(f"{name}.*.yaml"))]
        else:
            raise unknown("sweep", options.sweep, known)
        table = run_sweeps([load_sweep(path, options.overrides) for path in paths], options.out)
        print(f"\nreport: {write_report(table, name, options.out / name)}")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name != "capymoa":
            raise
        sys.exit("error: name a folder of streams with data=FOLDER, or install the extra tfmcache[capymoa]")
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes")
