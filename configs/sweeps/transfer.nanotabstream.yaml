description: Transfer of nanoTabStream, whose recency slopes are not optional.
project: tfmcache
program: tfmcache.evaluation.sweeps.trial
method: grid
command: ["${env}", "${interpreter}", -m, "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
metric: {name: transfer/accuracy, goal: maximize}
parameters:
  config: {value: configs/compact/nanotabstream.yaml}
  seed: {values: [0, 1]}
  stream: {values: [electricity, noaa, agr_a, sea_g, tree_r]}
  data: {value: null}  # the folder of stream files
