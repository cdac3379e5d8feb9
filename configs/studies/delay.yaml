# Labels that arrive late.
learners: [tfmcache, untrained, arf, srp, no_change]
streams: [noaa, agr_a, tree_r, electricity]
delay: [0, 100, 1000]
reports:
  delay: {kind: pivot, metric: accuracy, without: {stream: [electricity]}}
  delay_electricity: {kind: pivot, metric: accuracy, columns: delay, where: {stream: [electricity]}}
  delay_curves: {kind: lines, x: delay, metric: accuracy, xscale: symlog}
