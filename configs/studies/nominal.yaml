# What a forest gains or loses when nominal columns reach it as numbers.
learners: [arf, srp]
streams: [agr_a]
nominal: [true, false]
reports:
  nominal: {kind: pivot, metric: accuracy, columns: nominal}
