from tfmcache.evaluation.bench.learners import graph_pools_mb, size_mb, working_mb

__all__ = ["graph_pools_mb", "size_mb", "working_mb"]
