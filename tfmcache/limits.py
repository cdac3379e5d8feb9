"""The stated limits of one stream."""

MAX_COLUMNS = 1000
MAX_CLASSES = 100
MAX_BUDGET = 65_536  # rows in a cache
TOKEN_SLOTS = 1024  # a token's lowest digits name its column
WORD_SLOT = TOKEN_SLOTS - 1  # or mark it as a word
