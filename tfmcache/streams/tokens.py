"""Categories and words as the integers that the long memory keeps tallies of."""

import re
import zlib
from functools import lru_cache
from typing import Any

from tfmcache.limits import TOKEN_SLOTS, WORD_SLOT
from tfmcache.streams.cells import read_value, tidy

MAX_TEXT = 4096  # characters of a value that are split into words
_MARKS = r"\x00-/:-@\[-`{-\xbf\u0964\u2000-\u2bff\u3000-\u303f\uff01-\uff0f\U0001f000-\U0001faff"
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Chinese
_HAS_WORDS = re.compile(f"[ ,;|/{_UNSPACED}]")
# Not \w, which would split an Indic word at each vowel sign.
_WORD = re.compile(f"[^ {_MARKS}{_UNSPACED}]+|[^ ]")
_PAIR = re.compile(f"(?=([{_UNSPACED}]{{2}}))")  # these stand in for the words of a script without spaces
_DIGIT = re.compile(r"\d")


def value_tokens(value: Any, column: int) -> tuple[int, ...]:
    """One for a category, and one more for each different word if it has several; none for a number."""
    if not isinstance(category := read_value(value), str):
        return ()
    return _text_tokens(category, value[:MAX_TEXT] if isinstance(value, str) else category, column)


@lru_cache(maxsize=1024)
def _text_tokens(category: str, text: str, column: int) -> tuple[int, ...]:
    def token(text: str, slot: int) -> int:
        return zlib.crc32(text.encode(errors="surrogatepass"), column) * TOKEN_SLOTS + slot

    text = tidy(text).casefold()
    words = _WORD.findall(text) + _PAIR.findall(text) if _HAS_WORDS.search(text) else []
    # A number seldom repeats, but its shape does.
    words += [_DIGIT.sub("0", word) for word in words if not word.isalpha()]
    return token(category, column), *(token(word, WORD_SLOT) for word in dict.fromkeys(words))
