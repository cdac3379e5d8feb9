# An earlier default: python train.py config=checkpoints/long-memory-1
# It gives window-only a long memory. Only the mixer trains: see checkpoints/README.md.
model: nanotabstream
mask: sliding
window: 2048
absence: true
nanotabstream: {recall: true, late_records: true, break_ties: true, binned_columns: 256}
long_memory: {most_decay: 3.0}
prior:
  class_shares: [0.5, 0.17, 0.15, 0.08, 0.04, 0.03, 0.03]
  rare_share: 0.15
  identifier_share: 0.1
  in_turn_share: 0.03
  turnover_share: 0.1
  sorted_share: 0.03
  memory_share: 0.6
  longest: 12000
init: window-only
frozen: [summary, heads]
batch: 6
rows: 383  # one short of a refresh, which no scored row would use
rare_weight: 6
lr: 1.5e-3
warmup_steps: 20
steps: 2600
