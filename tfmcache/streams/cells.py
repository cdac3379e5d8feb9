"""What one raw value means: a number, a category, a moment, or nothing."""

import datetime as dt
import hashlib
import math
import re
import unicodedata
from collections.abc import Hashable
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tfmcache.errors import InputError


class Moment(NamedTuple):
    seconds: float  # since 1970; a moment without a time zone counts as UTC
    calendar: tuple[float, float, float]  # hour of the day, weekday, day of the year


class Category(str):
    """Text that is a category although it may spell a number or a missing value."""


Cell = float | str | Moment  # NaN is missing, and text is a category.

# fmt: off
MISSING_TEXT = frozenset({  # A label must be spelled exactly so, because "Na" may be a class.
    "", "?", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N",
    "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!",
})
# fmt: on
_MISSING_UNLESS_A_LABEL = {"none", "-", "--", ".", "n.a."}
_WORDS = {text.lower(): math.nan for text in MISSING_TEXT | _MISSING_UNLESS_A_LABEL}
_WORDS |= {"true": 1.0, "false": 0.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_LONGEST_CATEGORY = 80


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, pandas' NA or a masked value; pandas is not imported to find out."""
    if value is None or type(value).__name__ in ("NAType", "MaskedConstant"):
        return True
    return isinstance(value, Hashable) and bool(value != value)


def tidy(text: str) -> str:
    """One spelling for texts that look the same: accents composed, spaces single and plain."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_value(value: Any) -> Cell:
    if isinstance(value, str):
        if type(value) is Category:
            return str(value)
        return _read_short_text(value) if len(value) <= _LONGEST_CATEGORY else _read_long_text(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else math.nan
    if type(value) is int and value.bit_length() < 1024:
        return float(value)
    if is_missing(value):
        return math.nan
    if isinstance(value, dt.date):
        return _moment(value)
    if isinstance(value, np.datetime64):
        return read_value(value.astype("datetime64[us]").item())
    if isinstance(value, dt.timedelta | np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, dt.time):
        return _seconds_of_day(value)
    if isinstance(value, Real | Decimal | np.bool_):
        try:
            return read_value(float(value))
        except OverflowError:
            return math.nan
    if isinstance(value, bytes):
        return read_value(value.decode(errors="backslashreplace"))
    if not isinstance(value, Hashable):
        raise InputError(f"a feature holds a {type(value).__name__}; give each value a name of its own")
    return read_value(str(value))


@lru_cache(maxsize=1024)
def _read_short_text(text: str) -> Cell:
    text = tidy(text)
    if (word := _WORDS.get(text.lower())) is not None:
        return word
    try:
        if _ISO_DATE.fullmatch(text):
            return _moment(dt.datetime.fromisoformat(text))
        if clock := _CLOCK.fullmatch(text):
            return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3] or 0)
        number = float(text.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return text
    # float() also accepts "2024_01" and the hash "8e2569614270", which nobody means as numbers.
    if "_" in text or (math.isinf(number) and text[-1].isdigit()):
        return text
    return number if math.isfinite(number) else math.nan


def _read_long_text(text: str) -> Cell:
    """Long text is kept as its digest, so that a column of documents takes little memory."""
    cell = _read_short_text.__wrapped__(text)
    if isinstance(cell, str) and len(cell) > _LONGEST_CATEGORY:
        return "#" + hashlib.sha256(cell.encode(errors="surrogatepass")).hexdigest()
    return cell


def _seconds_of_day(time: dt.time | dt.datetime) -> float:
    return time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6


def _moment(day: dt.date) -> Moment:
    when = day if isinstance(day, dt.datetime) else dt.datetime(day.year, day.month, day.day)
    # Not timestamp(): for a naive datetime that depends on the machine's time zone.
    clock, offset = _seconds_of_day(when), when.utcoffset()
    seconds = (when.toordinal() - 719163) * 86400 + clock - (offset.total_seconds() if offset else 0)
    day_of_year = when.toordinal() - dt.date(when.year, 1, 1).toordinal() + 1
    return Moment(seconds, (clock / 3600, when.weekday(), day_of_year))
