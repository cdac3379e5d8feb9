"""The stated limits of one stream."""

MAX_COLUMNS = 1000
MAX_CLASSES = 100
MAX_BUDGET = 65_536  # rows that it remembers
SMALLEST_PROBABILITY = 1e-15  # in a log-loss, where a class never seen before must not cost infinity
INTERVAL = (0.05, 0.95)  # the quantiles whose coverage and width are scored
TOKEN_SLOTS = 1024  # a token's lowest digits name its column
WORD_SLOT = TOKEN_SLOTS - 1  # or mark it as a word
