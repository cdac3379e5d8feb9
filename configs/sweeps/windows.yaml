description: The sliding window, from 32 to 512 rows.
project: tfmcache
program: train.py
method: grid
metric: {name: val_split/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/fair.yaml, "${args_no_hyphens}"]
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  mask: {value: sliding}
  window: {values: [32, 64, 128, 256, 512]}
  seed: {values: [0, 1]}
