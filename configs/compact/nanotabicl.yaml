model: nanotabicl
nanotabicl: {width: 16, heads: 2, column_blocks: 1, row_blocks: 1, context_blocks: 2, summary_tokens: 2, classes: 2}
lr: 1.0e-2
steps: 400
