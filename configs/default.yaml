# The shipped checkpoint: python train.py config=configs/default.yaml
model: nanotabstream
mask: sliding
window: 2048
absence: true
nanotabstream:
  recall: true
  recalled_votes: true
  late_records: true
  break_ties: true
  key_bins: false
  row_width: 128
prior:
  class_shares: [0.47, 0.16, 0.15, 0.09, 0.05, 0.04, 0.04]
  rare_share: 0.2
  identifier_share: 0.15
  in_turn_share: 0.25
  turnover_share: 0.1
init: window-only
rows: 383
lr: 5.0e-3
warmup_steps: 20
batch: 48
steps: 1100
