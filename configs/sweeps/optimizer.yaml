description: Optimiser by learning rate.
project: tfmcache
program: train.py
method: grid
metric: {name: val/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
parameters:
  config: {value: configs/compact/nanotabpfn.yaml}
  optimizer: {values: [schedulefree, adamw, muon]}
  lr: {values: [0.003, 0.01]}
  seed: {values: [0, 1]}
