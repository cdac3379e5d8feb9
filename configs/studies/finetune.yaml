# Fine-tuning on a stream's prefix; both learners are scored on the rest alone.
learners: [tfmcache, finetuned]
streams: [electricity, noaa, agr_a]
warmup: 5000
options:
  finetuned: {prefix: "${warmup}", steps: 100}
reports:
  finetune: {kind: pivot, metric: accuracy}
