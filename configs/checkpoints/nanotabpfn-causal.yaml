# nanotabpfn-1, trained further under the causal mask, so that its cache grows with the budget.
model: nanotabpfn
mask: causal
window: 2000
recency_bias: true
init: nanotabpfn-1
rows: 2304
batch: 4
lr: 1.0e-3
steps: 240
prior: {max_columns: 16, delay_share: 0}
validate_every: 1000
save_every: 250
