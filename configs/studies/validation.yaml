# The suite to choose designs and checkpoints on. It needs no data: python study.py validation checkpoint=FILE
learners: [tfmcache, untrained]
streams: [val_tree, val_loans, val_clusters, val_hyperplane, val_led, val_sine, val_waveform,
          val_load, val_sensors, val_objects, val_spectra, val_phishing, val_segments, val_bananas]
reports:
  validation: {kind: pivot, metric: accuracy}
  validation_log_loss: {kind: pivot, metric: log_loss}
