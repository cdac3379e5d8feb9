"""The error that commands show as one line, without a traceback."""


class InputError(ValueError):
    """A file, value or option that the user can correct; the message names the cause."""
