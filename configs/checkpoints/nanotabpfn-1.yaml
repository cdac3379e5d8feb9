# The first stage of the shipped nanoTabPFN.
model: nanotabpfn
mask: sliding
window: 256
recency_bias: true
rows: 768
batch: 8
lr: 2.0e-3
warmup_steps: 200
steps: 5234
prior: {max_columns: 16, delay_share: 0}  # this family is not told of a delay
validate_every: 2000
save_every: 250
