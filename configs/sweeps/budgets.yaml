description: Cached against re-encoded with the shipped checkpoint, one memory budget per run.
project: tfmcache
program: serve_bench.py
method: grid
metric: {name: bench/cached_ms_per_row, goal: minimize}
command: ["${env}", "${interpreter}", "${program}", "${args}"]
parameters:
  budgets: {values: [128, 250, 500, 1000, 2000]}
  checkpoint: {value: default}
  start: {value: 2000}  # so that every budget is scored on the same rows
  laps: {value: 0}
