"""Run a stream study: python study.py NAME [key=value ...]"""

import sys
from functools import partial
from pathlib import Path

from tfmcache.cli import run_command
from tfmcache.evaluation.studies.run import main

if __name__ == "__main__":
    sys.exit(run_command(partial(main, Path(__file__).parent / "configs" / "studies")))
