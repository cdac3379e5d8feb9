# The paper's nanoTabPFN and its steps: python train.py config=configs/nanotabpfn.yaml
# Its smaller size, "356k", is the default of model=nanotabpfn. The paper's counts are for classes: 2.
model: nanotabpfn
mask: sliding
window: 256
steps: 20000
nanotabpfn: {layers: 4, width: 160, heads: 8, hidden: 320, classes: 10}
