# The paper's nanoTabICL and its steps: python train.py config=configs/nanotabicl.yaml
# The column stage is masked, so that it can be cached. nanotabicl.inducing=64 is the paper's own, which cannot.
model: nanotabicl
mask: sliding
window: 256
steps: 20000
nanotabicl: {width: 96, heads: 4, column_blocks: 2, row_blocks: 2, context_blocks: 6, summary_tokens: 4, classes: 10}
