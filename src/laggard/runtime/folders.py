"""The data folder, which one agent and one collector may use at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from laggard.errors import LaggardError

RECORDING_OFF = "recording-off"  # While this file exists, a restarted agent keeps recording off.


class Locked(LaggardError):
    """Another process holds the lock."""


@contextmanager
def locked(folder: Path, part: str) -> Iterator[None]:
    """The kernel frees the lock however its holder dies."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (folder / f"{part}.lock").open("a+")
    except OSError as error:
        raise LaggardError(f"cannot use {folder} for data ({error.strerror}); give another --data folder") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise Locked(
                f"the data folder {folder} is locked by another {part} (pid {file.read(20).strip() or 'unknown'}); "
                "stop it, or give another --data folder"
            ) from None
        with suppress(OSError):  # A full disk must not keep a part from starting.
            file.truncate(0)
            os.write(file.fileno(), b"%d\n" % os.getpid())
        yield


def write_whole(path: Path, data: bytes) -> None:
    """After a crash the file is the old one or the new one. Only its owner can read it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:  # noqa: PTH123
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
