model: nanotabpfn
nanotabpfn: {layers: 2, width: 32, heads: 2, hidden: 64, classes: 2}
lr: 1.0e-2
steps: 400
