"""Run a stream study: python study.py NAME [key=value ...]"""

from pathlib import Path

from tfmcache.evaluation.studies.command import main

if __name__ == "__main__":
    main(Path(__file__).parent / "configs" / "studies")
