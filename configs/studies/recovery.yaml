# Rows to regain 90% of the earlier accuracy after each of agr_a's abrupt drifts.
learners: [tfmcache, untrained, srp, arf]
streams: [agr_a]
measures: [recovery]
reports:
  recovery: {kind: pivot, metric: recovery_rows, columns: drift, digits: 0}
  recovery_baseline: {kind: pivot, metric: accuracy_before, columns: drift}
  recovery_curves: {kind: lines, x: since_drift, metric: drift_accuracy, panel: drift}
