from tfmcache.evaluation.evaluate import main

__all__ = ["main"]
