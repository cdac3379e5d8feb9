"""The error that commands show as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, value or option that the user can correct; the message names the cause."""


def unknown(kind: str, given: object, known: Iterable[str]) -> InputError:
    known = list(known)
    close = difflib.get_close_matches(str(given).lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(known)}"
    return InputError(f"unknown {kind} '{given}': {hint}")
