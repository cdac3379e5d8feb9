# The suite to choose designs and checkpoints on. It needs no data: python study.py validation checkpoint=FILE
learners: [tfmcache, untrained]
streams: [val_short, val_long]
reports:
  validation: {kind: pivot, metric: accuracy}
  validation_log_loss: {kind: pivot, metric: log_loss}
  validation_roc_auc: {kind: pivot, metric: roc_auc}
