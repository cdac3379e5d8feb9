description: Transfer to the paper's two-class streams, with and without a learned recency bias.
project: tfmcache
program: tfmcache.evaluation.sweeps.trial
method: grid
command: ["${env}", "${interpreter}", -m, "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
metric: {name: transfer/accuracy, goal: maximize}
parameters:
  config: {values: [configs/compact/nanotabpfn.yaml, configs/compact/nanotabicl.yaml]}
  recency_bias: {values: [false, true]}
  seed: {values: [0, 1]}
  stream: {values: [electricity, noaa, agr_a, sea_g, tree_r]}
  data: {value: null}  # the folder of stream files
