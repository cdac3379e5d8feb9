# Concepts that return, with repeated inputs (tree_r) and without them (tree_new).
learners: [tfmcache, untrained, arf, srp]
streams: [tree_r, tree_new]
measures: [scores, windows]
reports:
  returning: {kind: pivot, metric: accuracy}
  returning_curves: {kind: lines, x: row, metric: window_accuracy}
