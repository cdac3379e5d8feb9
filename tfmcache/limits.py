"""The stated limits of one stream."""

MAX_COLUMNS = 1000
MAX_CLASSES = 100
