description: The sliding window, from 32 to 512 rows.
project: tfmcache
program: train.py
method: grid
metric: {name: val/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  mask: {value: sliding}
  window: {values: [32, 64, 128, 256, 512]}
  rows: {value: 576}  # longer than the widest window
  batch: {value: 4}
  steps: {value: 250}
  validation_streams: {value: 48}
  seed: {values: [0, 1]}
