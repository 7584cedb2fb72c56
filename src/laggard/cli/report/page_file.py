"""Writes the page of `--html` without harming what is there."""

import os
from pathlib import Path

from laggard.errors import LaggardError

_PAGE_SUFFIXES = (".html", ".htm")


def check_target(path: Path, sources: list[str]) -> None:
    """Before the work. `--html result.json other.json` is an easy slip, so only a page is ever replaced."""
    if path.is_dir() or not path.parent.is_dir():
        raise LaggardError(f"--html {path}: not a file in a folder that exists; give a name such as report.html")
    if not path.exists():
        return
    if any(Path(source).exists() and path.samefile(source) for source in sources):
        raise LaggardError(f"--html {path} is also a source; give another name, such as report.html")
    if not path.is_file() or (path.stat().st_size and path.resolve().suffix.lower() not in _PAGE_SUFFIXES):
        raise LaggardError(f"--html {path} exists and is not a page; give another name, such as report.html")


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".laggard-{os.getpid()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
        draft.replace(path)
    except OSError as error:
        raise LaggardError(f"{path}: cannot be written ({error.strerror}); give --html another place") from None
    finally:
        draft.unlink(missing_ok=True)
