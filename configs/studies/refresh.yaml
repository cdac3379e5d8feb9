# Refitting a re-encoding learner only every K rows.
learners: [reencode]
streams: [noaa]
limit: 2000
vary: {refresh: [1, 10, 100, 1000]}
reports:
  refresh: {kind: summary, metrics: [accuracy, ms_per_row]}
  refresh_curves: {kind: lines, x: refresh, metric: accuracy, xscale: log}
