description: Family by mask, with accuracy per drift kind.
project: tfmcache
program: train.py
method: grid
metric: {name: val_split/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/fair.yaml, "${args_no_hyphens}"]
parameters:
  config: {values: [configs/compact/nanotabpfn.yaml, configs/compact/nanotabicl.yaml]}
  mask: {values: [bidirectional, causal, sliding]}
  seed: {values: [0, 1]}
