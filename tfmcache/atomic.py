"""Writing a file so that a reader, or a crash, sees either the old content or the new."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields an empty file to write, which takes the place of `path` if the block ends well.

    A link is followed and an existing file keeps its mode. A new one is its owner's alone if `private`.
    """
    if path.exists() and not path.is_file():  # a pipe or a device can only be written to
        yield path
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial{''.join(target.suffixes[-2:])}")
    try:
        try:
            partial.touch(0o600 if private or target.exists() else 0o666, exist_ok=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, private: bool = False) -> None:
    with replacing(path, private) as partial:
        partial.write_bytes(content)
