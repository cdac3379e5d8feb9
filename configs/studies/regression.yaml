# Numeric targets. Every peer runs with and without the last target as a column, and over its main setting.
learners: [tfmcache, tfmcache_dicts, untrained, no_change, arf_regressor, soknl, sgbr, fimtdd, knn,
           river_arf_regressor, river_tree, river_rules, river_linear]
streams: [bike, california_housing, elevators, fried, kings_county, metrotraffic]
options:
  arf_regressor: {last_target: false}
  fimtdd: {regression_tree: false}
  knn: {k: 3}
  soknl: {k_value: 100}
  river_arf_regressor: {max_features: 0.6, aggregation_method: mean}  # as in MOA, and better than River's own
  river_tree: {leaf_prediction: adaptive}
  river_rules: {pred_type: adaptive}
vary:
  last_target: [false, true]
  regression_tree: [false, true]
  k: [3, 10]
  k_value: [20, 100]
  leaf_prediction: [adaptive, mean]
  pred_type: [adaptive, mean]
reports:
  regression: {kind: pivot, metric: r2, best_of: [regression_tree, k, k_value, leaf_prediction, pred_type]}
  regression_coverage: {kind: pivot, metric: coverage}
  regression_width: {kind: pivot, metric: width}
  regression_time: {kind: pivot, metric: cpu_ms_per_row}
