model: nanotabicl
nanotabicl: {width: 32, heads: 2, column_blocks: 1, row_blocks: 1, context_blocks: 3, summary_tokens: 2, classes: 2}
lr: 3.0e-3
