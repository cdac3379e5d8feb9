"""ARFF as Weka and MOA write it: liac-arff reads it, once what it rejects is spelled its way."""

import datetime as dt
import re
from collections.abc import Iterable, Iterator
from typing import Any

import arff
import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.table import Batch, ReadOptions, choose_target, transposed

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_COMMENT = re.compile(rf"({_QUOTED})|\s%.*")
_COMMA = re.compile(rf"({_QUOTED})|,")
# fmt: off
_JAVA_DATE_FIELDS = {
    "yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d",
    "HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p",
    "EEE": "%a", "Z": "%z", "X": "%z", "XXX": "%z",
}
# fmt: on


class _Lines:
    """The file's lines for liac-arff, which knows no dates and loses count of lines in the data."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.number = 0
        self.date_formats: list[str | None] = []  # one for each attribute

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.number += 1
            line = line.strip()
            if "%" in line:
                line = _COMMENT.sub(r"\1", line).rstrip()
            if line.startswith("@") and (attribute := _ATTRIBUTE.fullmatch(line)):
                yield f"@attribute {attribute[1]} {self._type(attribute[2])}"
            elif line[:9].lower() == "@relation":
                yield "@relation unnamed"  # MOA puts whole command lines here.
            else:
                yield line.removesuffix(",")  # MOA ends each row with a comma.

    def _type(self, declared: str) -> str:
        is_date = declared.lower().startswith("date")
        pattern = declared[4:].strip().strip("\"'").replace("\\'", "'")
        self.date_formats.append(_strptime_format(pattern) if is_date and pattern else None)
        if is_date:
            return "string"  # Without a pattern it is ISO 8601, which `read_value` knows.
        if re.match("integer|real|numeric", declared, re.IGNORECASE):
            return "numeric"  # liac-arff would cut 1.5 to 1 in an integer attribute; Weka does not.
        # Without the spaces, liac-arff takes exponential time to reject a malformed list.
        return _COMMA.sub(lambda match: match[1] or ", ", declared)


def read_arff(text: Iterable[str], options: ReadOptions) -> Iterator[Batch]:
    lines = _Lines(text)
    try:
        relation = arff.load(lines, return_type=arff.DENSE_GEN)
        types = dict(relation["attributes"])
        target = choose_target(list(types), options.target)
        for numbers, cells in transposed(((lines.number, row) for row in relation["data"]), len(types)):
            columns: dict[str, Any] = dict(zip(types, cells, strict=True))
            labels = columns.pop(target)
            for (name, kind), form in zip(types.items(), lines.date_formats, strict=True):
                if name != target and kind == "NUMERIC":
                    columns[name] = np.array(columns[name], np.float64)
                elif name != target and form:
                    columns[name] = [_date(c, form, n) for c, n in zip(columns[name], numbers, strict=True)]
            yield Batch(columns, labels, numbers)
    except arff.ArffException as error:
        # Not str(error): that fails on a row with a percent sign.
        raise InputError(error.message.replace("%d", str(lines.number), 1)[:200]) from None
    except (InputError, UnicodeError):
        raise
    except (ValueError, IndexError) as error:
        raise InputError(f"line {lines.number} is not valid ARFF ({error})") from None


def _strptime_format(java_pattern: str) -> str:
    return re.sub(
        r"'([^']*)'?|([A-Za-z])\2*",
        lambda match: match[1] or _JAVA_DATE_FIELDS.get(match[0], match[0]),
        java_pattern,
    )


def _date(text: str | None, form: str, line: int) -> dt.datetime | None:
    try:
        return None if text is None else dt.datetime.strptime(text, form)
    except ValueError:
        raise InputError(f"line {line}: {text!r} is no date like {form}") from None
