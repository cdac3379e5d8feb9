# The shipped regressor: python train.py config=checkpoints/regressor
task: regression
init: long-memory-1
nanotabstream: {kernel_fit: true, linear_fit: false, key_bins: false, surprise: false, recalled_votes: true,
  recent_votes: false, sharp_votes: false, distance_kernel: false, long_heads: 3, probe_rows: 256, landmarks: 96,
  solver_steps: 2}
long_memory: {spread_rows: 16}
prior:
  temporal_share: 0.55
  max_columns: 48
  identifier_share: 0.07
  delay_share: 0.1
  young_share: 0.5
  memory_share: 0.85
  longest: 8000
  returning_share: 0.05
batch: 4
rows: 511  # one short of a refresh, which no scored row would use
lr: 3.0e-3
gradient_clip: 0.3
warmup_steps: 50
steps: 2458
