# python benchmarks/ablation.py: nanoTabStream without each stage. The method is in docs/ablation.md.
train: [model=nanotabstream, window=2048, init=window-only, steps=160, lr=2.0e-3, warmup_steps=10,
  nanotabstream.break_ties=true, validation_streams=0, wandb_project=null]
models:
  full: []
  key_bins: [nanotabstream.key_bins=false]
  recent_votes: [nanotabstream.recent_votes=false]
  probe: [nanotabstream.probe=false]
  sharp_votes: [nanotabstream.sharp_votes=false]
  distance_kernel: [nanotabstream.distance_kernel=false]
  corrected_votes: [nanotabstream.corrected_votes=false]
  changes: [nanotabstream.changes=false]
  records: [nanotabstream.records=false]
  additive_fit: [nanotabstream.additive_fit=false]
  pair_evidence: [nanotabstream.pair_evidence=false]
  cell_refinement: [nanotabstream.cell_refinement=false]
  class_readout: [nanotabstream.class_readout=false]
  surprise: [nanotabstream.surprise=false]
  temporal_fit: [nanotabstream.temporal_fit=false]
  linear_fit: [nanotabstream.linear_fit=false]
  conditional_gains: [nanotabstream.conditional_gains=false]
  long_votes: [nanotabstream.long_votes=false]
  last_labels: [nanotabstream.last_labels=false]
  drift_trust: [nanotabstream.drift_trust=false]
  product: [nanotabstream.product=false]
  class_shares: [nanotabstream.class_shares=false]
  three_long_heads: [nanotabstream.long_heads=3]
  three_off: [nanotabstream.key_bins=false, nanotabstream.recent_votes=false, nanotabstream.distance_kernel=false]
  five_off: [nanotabstream.key_bins=false, nanotabstream.recent_votes=false, nanotabstream.distance_kernel=false,
    nanotabstream.surprise=false, nanotabstream.class_readout=false]
  seven_off: [nanotabstream.key_bins=false, nanotabstream.recent_votes=false, nanotabstream.distance_kernel=false,
    nanotabstream.surprise=false, nanotabstream.class_readout=false, nanotabstream.corrected_votes=false,
    nanotabstream.cell_refinement=false]
  eight_off: [nanotabstream.key_bins=false, nanotabstream.recent_votes=false, nanotabstream.sharp_votes=false,
    nanotabstream.corrected_votes=false, nanotabstream.conditional_gains=false, nanotabstream.surprise=false,
    nanotabstream.cell_refinement=false, nanotabstream.class_readout=false]
  other_batches: [seed=2]  # the full model again: what training alone moves
learners: [tfmcache]
streams: [val_short, val_long]
limit: 10000
measures: [scores]
