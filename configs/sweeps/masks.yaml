description: Family by mask, with accuracy per drift kind.
project: tfmcache
program: train.py
method: grid
metric: {name: val/accuracy, goal: maximize}
command: ["${env}", "${interpreter}", "${program}", config=configs/compact/protocol.yaml, "${args_no_hyphens}"]
parameters:
  config:
    values: [configs/compact/nanotabpfn.yaml, configs/compact/nanotabicl.yaml, configs/compact/nanotabstream.yaml]
  mask: {values: [bidirectional, causal, sliding]}
  seed: {values: [0, 1]}
