# Memory growth, and the price of a million rows. tfmcache grows until its long memory is full.
# Pin it to one core:
#   OMP_NUM_THREADS=1 taskset -c 0 python study.py costs data=FOLDER
learners: [tfmcache_dicts, hat, arf, srp, leveraging_bagging, sam_knn, evoautoml, asml, oaml]
streams: [electricity, noaa, agr_a]
options:
  tfmcache_dicts: {device: cpu}
measures: [scores, timing, growth]
reports:
  growth: {kind: pivot, metric: kb_per_row, digits: 2}
  cloud_cost: {kind: pivot, metric: usd_per_million_rows}
