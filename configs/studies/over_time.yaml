# Accuracy in tumbling windows of 1,000 rows.
learners: [tfmcache, arf, srp]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r]
measures: [windows]
reports:
  over_time: {kind: lines, x: row, metric: window_accuracy}
