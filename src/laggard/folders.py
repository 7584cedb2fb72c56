"""The data folder, which one agent and one collector may use at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from laggard.errors import LaggardError

RECORDING_OFF = "recording-off"  # While this file exists, a restarted agent keeps recording off.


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
            raise LaggardError(
                f"the data folder {folder} is locked by another {part} (pid {file.read(20).strip() or 'unknown'}); "
                "stop it, or give another --data folder"
            ) from None
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield
