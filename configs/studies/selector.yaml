# Choosing a memory size around the sine stream's first drift: fixed sizes, selectors, a vote and oracles.
learners: [reencode, selector, selector of two sizes, size_vote]
streams: [sine]
limit: 1500
vary: {budget: [50, 100, 250, 500, 1000]}
options:
  selector: {budgets: "${vary.budget}"}
  selector of two sizes: {learner: selector, budgets: [50, 1000]}
  size_vote: {budgets: "${vary.budget}"}
measures: [near_drift]
reports:
  selector: {kind: oracles, spans: {around the drift: [-500, 500], 300 rows after: [0, 300]}}
  selector_curves: {kind: lines, x: since_drift, metric: near_drift_accuracy}
