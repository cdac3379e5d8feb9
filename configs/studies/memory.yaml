# Memory policies of a re-encoding learner, and the selector over several sizes, across agr_a's first drift.
learners: [reencode, selector]
streams: [agr_a]
limit: 10000
vary: {memory: [fifo, dual_fifo, cure], budget: [250, 1000]}
queries: [20]  # one pass over the context answers twenty rows
measures: [scores, timing, recovery]
reports:
  memory: {kind: summary, metrics: [accuracy, ms_per_row]}
  memory_recovery: {kind: pivot, metric: recovery_rows, columns: drift, digits: 0}
