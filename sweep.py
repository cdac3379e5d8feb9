"""Run a wandb sweep here, offline: python sweep.py NAME [key=value ...]"""

from tfmcache.cli import run_command
from tfmcache.evaluation.sweeps.run import main

if __name__ == "__main__":
    raise SystemExit(run_command(main))
