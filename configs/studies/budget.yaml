# The memory budget: accuracy, and the rows needed to recover from a drift.
# These lie within the window; only one above 2,048 gets a long memory.
learners: [tfmcache, cosine_vote]
streams: [noaa, agr_a, tree_r]
vary: {budget: [100, 250, 500, 1000]}
measures: [scores, recovery]
reports:
  budget: {kind: lines, x: budget, metric: accuracy, xscale: log}
  budget_recovery: {kind: pivot, metric: recovery_rows, columns: drift, digits: 0, where: {stream: [agr_a]}}
