"""Cached serving against re-encoding: `python serve_bench.py --budgets 128..2000`."""

from tfmcache.cli import run_command
from tfmcache.evaluation.bench.command import main

if __name__ == "__main__":
    raise SystemExit(run_command(main))
