# The mask and window studies. Every mask trains on the same streams and the same target rows.
window: 256
history: 1408
rows: 256  # with the history, 1,536 rows of context and the queries
queries: 128
batch: 8
steps: 1000
# Only the cacheable masks could learn from late labels or from a row's neighbours in time.
prior: {max_columns: 10, max_classes: 2, delay_share: 0, temporal_share: 0}
validation: split
validation_streams: 320
short_contexts: [32, 64, 128, 256, 512]
validate_every: 1000
save_every: 250
