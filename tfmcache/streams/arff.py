"""ARFF as Weka and MOA write it: liac-arff reads it, once what it rejects is spelled its way."""

import datetime as dt
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import arff
import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.cells import Category, is_missing, read_value
from tfmcache.streams.table import FileBatch, Table, transposed

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_COMMENT = re.compile(rf"({_QUOTED})|\s%.*")
_SEPARATOR = re.compile(rf"({_QUOTED})|\s*,\s*|\s+")  # Weka and MOA take blanks for commas.
_BLANK = re.compile(r"\s")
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
                line = line.removesuffix(",").rstrip()  # MOA ends each row with a comma.
                yield _with_commas(line) if _BLANK.search(line) and line[0] not in "@{%" else line

    def _type(self, declared: str) -> str:
        is_date = declared.lower().startswith("date")
        pattern = declared[4:].strip().strip("\"'").replace("\\'", "'")
        self.date_formats.append(_strptime_format(pattern) if is_date and pattern else None)
        if is_date:
            return "string"  # Without a pattern it is ISO 8601, which `read_value` knows.
        if re.match("integer|real|numeric", declared, re.IGNORECASE):
            return "numeric"  # liac-arff would cut 1.5 to 1 in an integer attribute; Weka does not.
        return "{" + _with_commas(declared[1:-1].strip()) + "}" if declared.endswith("}") else declared

    @contextmanager
    def reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except arff.ArffException as error:
            # Not str(error): that fails on a row with a percent sign.
            raise InputError(error.message.replace("%d", str(self.number), 1)[:200]) from None
        except (InputError, UnicodeError):
            raise
        except (ValueError, IndexError) as error:
            raise InputError(f"line {self.number} is not valid ARFF ({error})") from None


def is_arff(head: Sequence[str]) -> bool:
    first = next((line for line in map(str.strip, head) if line and line[0] != "%"), "")
    return first.lower().startswith(("@relation", "@attribute"))


def read_arff(text: Iterable[str]) -> Table:
    lines = _Lines(text)
    with lines.reporting_faults():
        relation = arff.load(lines, return_type=arff.DENSE_GEN)
    names = [name for name, _ in relation["attributes"]]

    def batches() -> Iterator[FileBatch]:
        with lines.reporting_faults():
            for columns, numbers in transposed(((lines.number, row) for row in relation["data"]), names):
                for (name, kind), form in zip(relation["attributes"], lines.date_formats, strict=True):
                    columns[name] = _values(columns[name], kind, form, numbers)
                yield FileBatch(columns, numbers)

    return Table(names, batches())


def _values(cells: Any, kind: str | list[str], date_format: str | None, lines: Sequence[int]) -> Any:
    if kind == "NUMERIC":
        return np.array(cells, np.float64)
    if date_format:
        return [_date(cell, date_format, line) for cell, line in zip(cells, lines, strict=True)]
    # Only ? is missing in ARFF: a declared "none" or "NA" is a value.
    declared = kind if isinstance(kind, list) else []
    marked = {value: Category(value) for value in declared if value and is_missing(read_value(value))}
    return list(map(marked.get, cells, cells))


def _with_commas(values: str) -> str:
    # Without the spaces, liac-arff takes exponential time to reject a malformed list.
    return _SEPARATOR.sub(lambda match: match[1] or ", ", values)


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
