# Every learner that runs on a CPU, with labels that arrive late.
learners: [tfmcache, arf, srp, hat, leveraging_bagging, sam_knn, evoautoml, asml, oaml, river_arf,
           extra_trees, cosine_vote, no_change, majority]
streams: [noaa, agr_a, tree_r]
delay: [0, 100, 1000]
reports:
  delay_peers: {kind: pivot, metric: accuracy}
  delay_peers_curves: {kind: lines, x: delay, metric: accuracy, xscale: symlog}
