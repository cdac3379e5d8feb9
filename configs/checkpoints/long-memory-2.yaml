# An earlier default, in two runs. The second has a lower rate, and fewer landmarks for a smaller state.
#   python train.py config=checkpoints/long-memory-2 out=runs/start
#   python train.py config=checkpoints/long-memory-2 init=runs/start/model.safetensors lr=1.2e-3 seed=1 \
#     nanotabstream.landmarks=48 warmup_steps=20 workers=2 stale_gradients=true steps=1524
init: long-memory-1
nanotabstream: {kernel_fit: true, linear_fit: false, key_bins: false, surprise: false, class_readout: false,
  long_heads: 4, recent_heads: 3, probe_rows: 256, recent_rows: 256, solver_steps: 4}
long_memory: {most_steps: 12, rate: 9.0e-3, code_rate: 0.04, sparsity: 0.035,
  input_sparsity: 0.15, recent_share: 0.2, fresh_share: 0.1, tolerance: 0.12, solves_rare: true, spread_rows: 16}
prior:
  class_shares: [0.47, 0.17, 0.17, 0.09, 0.04, 0.03, 0.03]
  rare_share: 0.12
  identifier_share: 0.07
  in_turn_share: 0.03
  turnover_share: 0.08
  sorted_share: 0.03
  young_share: 0.45
  memory_share: 0.45
  longest: 12000
batch: 6
rows: 383  # one short of a refresh, which no scored row would use
rare_weight: 4
lr: 2.5e-3
gradient_clip: 0.15  # about the usual norm, so that a few wide or many-class batches do not decide
warmup_steps: 50
steps: 3450
