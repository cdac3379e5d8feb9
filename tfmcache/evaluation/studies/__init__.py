"""Stream studies: a config names a grid of passes, what to measure and what to draw."""

from tfmcache.evaluation.studies.run import Study, load_study, run_study

__all__ = ["Study", "load_study", "run_study"]
