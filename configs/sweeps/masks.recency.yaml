description: The window of 256 rows, with a learned recency bias.
project: tfmcache
program: train.py
method: grid
metric: {name: val_split/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/fair.yaml, "${args_no_hyphens}"]
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  mask: {value: sliding}
  recency_bias: {value: true}
  seed: {values: [0, 1]}
