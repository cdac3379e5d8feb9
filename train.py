"""Pretrain a causal tabular model: `python train.py mask=sliding window=256`. See docs/training.md."""

from tfmcache.cli import run_command
from tfmcache.training.run import main

if __name__ == "__main__":
    raise SystemExit(run_command(main))
