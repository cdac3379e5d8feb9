# ROC-AUC from row 2,000 where a long memory counts: no drift, a rare class, and identifiers.
learners: [tfmcache, untrained, logistic]
streams: [adult, crash, insteval, flights]
vary: {lr: [0.1, 0.3, 1.0]}
warmup: 2000
reports:
  ranking: {kind: pivot, metric: roc_auc}
  ranking_precision: {kind: pivot, metric: average_precision}
