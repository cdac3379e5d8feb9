"""The stated limits of one stream."""

MAX_COLUMNS = 1000
MAX_CLASSES = 100
MAX_BUDGET = 65_536  # rows in a cache
