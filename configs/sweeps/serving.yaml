description: Cached against re-encoded per stream and budget.
project: tfmcache
program: tfmcache.evaluation.sweeps.trial
method: grid
command: ["${env}", "${interpreter}", -m, "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
metric: {name: bench/cached_accuracy, goal: maximize}
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  seed: {values: [0, 1]}
  stream: {values: [electricity, noaa, sea_g]}
  budgets: {value: 128..1000}
  data: {value: null}  # the folder of stream files
