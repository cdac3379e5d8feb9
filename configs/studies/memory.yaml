# Memory policies of a re-encoding learner, by budget and stream.
learners: [reencode]
streams: [noaa, agr_a, tree_r]
limit: 12000  # past the first drift of agr_a, and two of tree_r
vary: {memory: [fifo, dual_fifo, cure], budget: [100, 250, 500, 1000]}
queries: 20  # one pass over the context answers twenty rows
measures: [scores, timing, recovery]
reports:
  memory: {kind: pivot, metric: accuracy}
  memory_curves: {kind: lines, x: budget, metric: accuracy, xscale: log}
  memory_recovery: {kind: pivot, metric: recovery_rows, columns: drift, digits: 0, where: {stream: [agr_a]}}
