# The shipped checkpoint, in two runs. The second has a lower rate, and lets fewer rows pass between refreshes.
#   python train.py config=default out=runs/start
#   python train.py config=default init=runs/start/model.safetensors nanotabstream.longest_wait=256 lr=5e-4 \
#     warmup_steps=20 seed=3 steps=1700
init: long-memory-2
nanotabstream: {linear_fit: true, robust_fits: true, solver_steps: 5, top_columns: 8,
  key_bins: true, bins_beside_memory: false, recent_heads: 4, longest_wait: 512}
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
lr: 8.0e-4  # at twice that, the noise of so small a batch undoes what is learned
gradient_clip: 0.15  # about the usual norm, so that a few wide or many-class batches do not decide
warmup_steps: 50
seed: 2
steps: 3500
workers: 2
stale_gradients: true
