# The shipped nanoTabPFN, at the paper's "356k" size.
model: nanotabpfn
mask: sliding
window: 256
recency_bias: true
rows: 768
batch: 8
lr: 1.5e-3
init: nanotabpfn-1
seed: 1
warmup_steps: 200
steps: 7910
prior: {max_columns: 16, delay_share: 0}  # this family is not told of a delay
validate_every: 2000
save_every: 250
