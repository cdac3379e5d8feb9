# Scores on twelve streams, in arrival order and with the rows shuffled inside blocks of 100.
learners: [tfmcache, untrained, arf, srp, no_change, majority]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r,
          posture_part, covtype_part, keystroke, outdoor, digits_shuffled, gas_shuffled]
shuffle: [0, 100]
reports:
  accuracy:
    kind: pivot
    metric: accuracy
    where: &paper {shuffle: [0], stream: &six [electricity, noaa, agr_a, sea_g, rbf_m, tree_r]}
  accuracy_ranks: {kind: ranks, where: *paper}
  accuracy_breadth: {kind: pivot, metric: accuracy, where: {shuffle: [0]}, without: {stream: *six}}
  accuracy_shuffled: {kind: pivot, metric: accuracy, without: {shuffle: [0], stream: [agr_a, sea_g, rbf_m, tree_r]}}
  log_loss: &per_stream {kind: pivot, metric: log_loss, where: {shuffle: [0]}, without: {learner: [no_change, majority]}}
  calibration_error: {<<: *per_stream, metric: calibration_error}
  cpu_time: {<<: *per_stream, metric: cpu_ms_per_row}
