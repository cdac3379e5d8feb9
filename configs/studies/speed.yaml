# Time per row beside accuracy, on the paper's streams and two wide ones. Pin it to one core:
#   OMP_NUM_THREADS=1 taskset -c 0 python study.py speed data=FOLDER
learners: [tfmcache_dicts, tfmcache, arf, srp, river_arf]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r, covtype_part, gas_shuffled]
options:
  tfmcache: {device: cpu}
  tfmcache_dicts: {device: cpu}
limit: 8192
timing_warmup: 2048  # the window is full, and Java has compiled its hot paths
redo: ${learners}  # times are only comparable within one run
reports:
  speed: {kind: summary, metrics: [accuracy, ms_per_row, median_ms, p99_ms]}
  speed_pareto: {kind: pareto, without: {stream: [covtype_part, gas_shuffled]}}
