# Accuracy over the first thousand rows.
learners: [tfmcache, untrained, arf, srp, cosine_vote]
streams: [electricity, noaa, agr_a, rbf_m, keystroke, digits_shuffled]
limit: 1000
measures: [cold_start]
reports:
  cold_start: {kind: lines, x: row, metric: early_accuracy, xscale: log}
