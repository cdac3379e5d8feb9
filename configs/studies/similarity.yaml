# The similarity vote on raw features and on nanoTabICL's frozen rows, and without its decay or its gate.
learners: [cosine_vote, no decay, no gate, representation_vote]
streams: [electricity, noaa, agr_a, sea_g, rbf_m, tree_r]
options:
  no decay: {learner: cosine_vote, half_life: .inf, drift_half_life: .inf}
  no gate: {learner: cosine_vote, gate: .inf}
reports:
  similarity: {kind: pivot, metric: accuracy}
  similarity_paired: {kind: paired, against: cosine_vote, metrics: [accuracy, cpu_ms_per_row]}
