# The time of a call that answers q rows and then learns them, fitted as t(q) = A + q * gamma.
learners: [tfmcache_rows, reencode]
streams: [noaa]
limit: 1300
vary: {budget: 1000}  # so that both hold the same rows
timing_warmup: 1000  # the memory is full
queries: [1, 10, 100]
redo: ${learners}  # times are only comparable within one run
reports:
  queries: {kind: query_cost}
  queries_curves: {kind: lines, x: queries, metric: call_ms, xscale: log, yscale: log}
