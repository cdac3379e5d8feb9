# The shipped nanoTabICL.
model: nanotabicl
mask: sliding
window: 256
recency_bias: true
nanotabicl: {width: 64, heads: 4, column_blocks: 2, row_blocks: 2, context_blocks: 4, summary_tokens: 3}
rows: 768
batch: 12
lr: 2.0e-3
warmup_steps: 200
steps: 4468
prior: {max_columns: 16, delay_share: 0}  # this family is not told of a delay
validate_every: 2000
save_every: 250
