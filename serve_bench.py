"""Cached serving against re-encoding: `python serve_bench.py --budgets 128..2000`."""

from tfmcache.evaluation.serve_bench_command import main

if __name__ == "__main__":
    main()
