# Each flight's label arrives when it lands, and no learner is told of a delay.
learners: [tfmcache_dicts, logistic]
streams: [flights]
limit: 16000
arrivals: true
vary: {lr: [0.1, 0.3, 1.0]}
warmup: 2000
reports:
  landing: {kind: summary, metrics: [roc_auc, log_loss, accuracy]}
