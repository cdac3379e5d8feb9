# For quick sweeps: short, narrow, two-class streams that a CPU core can learn in a minute or two.
window: 64
rows: 128
history: 0
batch: 8
steps: 400
warmup_steps: 20
# Only the cacheable masks could learn from late labels or from a row's neighbours in time.
prior: {max_columns: 3, max_classes: 2, delay_share: 0, temporal_share: 0}
validation: split  # one context, then its queries, which every mask can answer
validation_streams: 96
validate_every: 200
