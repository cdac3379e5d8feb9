# Scores on twelve streams, in arrival order and with the rows shuffled inside blocks of 100.
learners: [tfmcache, untrained, arf, srp, no_change, majority]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r,
          posture_part, covtype_part, keystroke, outdoor, digits_shuffled, gas_shuffled]
shuffle: [0, 100]
reports:
  accuracy:
    kind: pivot
    metric: accuracy
    where: &six {shuffle: [0], stream: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r]}
  accuracy_breadth:
    kind: pivot
    metric: accuracy
    where: {shuffle: [0], stream: [posture_part, covtype_part, keystroke, outdoor, digits_shuffled, gas_shuffled]}
  accuracy_shuffled:
    kind: pivot
    metric: accuracy
    where: {shuffle: [100], stream: [electricity, noaa, posture_part, covtype_part, keystroke, outdoor, digits_shuffled, gas_shuffled]}
  log_loss: {kind: pivot, metric: log_loss, where: &forecasters {shuffle: [0], learner: [tfmcache, untrained, arf, srp]}}
  calibration_error: {kind: pivot, metric: calibration_error, where: *forecasters}
  accuracy_time: {kind: pivot, metric: cpu_ms_per_row, where: *forecasters}
  accuracy_ranks: {kind: ranks, where: *six}
