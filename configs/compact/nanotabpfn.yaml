model: nanotabpfn
nanotabpfn: {layers: 3, width: 32, heads: 2, hidden: 64, classes: 2}
lr: 6.0e-3
