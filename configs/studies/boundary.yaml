# Decision boundaries just before the sine stream's first drift, and 50, 250 and 1,000 rows after it.
learners: [tfmcache_rows, arf, hat, cosine_vote]
streams: [sine]
probes: [1000, 1050, 1250, 2000]
reports:
  boundary: {kind: boundaries}
