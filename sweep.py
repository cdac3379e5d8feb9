"""Run a wandb sweep file locally: `python sweep.py NAME [key=value ...]`. See docs/sweeps.md."""

from pathlib import Path

from tfmcache.evaluation.sweeps.command import main

if __name__ == "__main__":
    main(Path(__file__).parent / "configs" / "sweeps")
