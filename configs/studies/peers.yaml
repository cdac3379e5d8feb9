# The classical and AutoML learners on six of the paper's streams, beside its figures.
learners: [tfmcache, arf, srp, hat, leveraging_bagging, sam_knn, evoautoml, asml, oaml, cosine_vote, no_change, majority]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r]
reports:
  peers: {kind: pivot, metric: accuracy}
  peers_against_paper:
    kind: beside_quoted
    quoted:  # Verma et al., arXiv 2610.05352, Table 9
      arf: {electricity: 0.900, noaa: 0.798, agr_a: 0.875, sea_g: 0.890, rbf_m: 0.888, tree_r: 0.738}
      srp: {electricity: 0.894, noaa: 0.794, agr_a: 0.914, sea_g: 0.878, rbf_m: 0.874, tree_r: 0.743}
      evoautoml: {electricity: 0.928, noaa: 0.779, agr_a: 0.918, sea_g: 0.878, rbf_m: 0.890, tree_r: 0.703}
  peers_ranks: {kind: ranks}
  peers_pareto: {kind: pareto, cost: cpu_ms_per_row}
