description: Cached against re-encoded per stream and budget, with the window sweep's models of 256 rows.
project: tfmcache
program: tfmcache.evaluation.sweeps.trial
method: grid
command: ["${env}", "${interpreter}", -m, "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
metric: {name: bench/cached_accuracy, goal: maximize}
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  window: {value: 256}
  rows: {value: 576}
  batch: {value: 4}
  steps: {value: 250}
  validation_streams: {value: 48}
  seed: {values: [0, 1]}
  stream: {values: [electricity, noaa, sea_g]}
  budgets: {value: 128..1000}
  limit: {value: 3000}
  scored: {value: 100}
  data: {value: null}  # the folder of stream files
