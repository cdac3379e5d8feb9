"""Run a stream study: python study.py NAME [key=value ...]"""

from tfmcache.cli import run_command
from tfmcache.evaluation.studies import main

if __name__ == "__main__":
    raise SystemExit(run_command(main))
