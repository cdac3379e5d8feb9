"""The cache against re-encoding: `serve_bench.py` and `tfmcache bench`."""
