"""A pinned side of `laggard compare`: its timings, as gzipped JSON."""

import gzip
import os
import re
import zlib
from pathlib import Path

import msgspec

from laggard.errors import LaggardError
from laggard.reports.timings.table import Timings, pack, unpack

BASELINE_SUFFIX = ".baseline"
MAX_BYTES = 32 << 20  # Unpacked.


def is_baseline(source: str) -> bool:
    return source.endswith(BASELINE_SUFFIX) or (source.startswith("@") and not os.path.lexists(source))


def baseline_path(name: str, data_dir: Path) -> Path:
    if name.endswith(BASELINE_SUFFIX):
        return Path(name)
    if not re.fullmatch(r"@?\w[\w.-]{0,99}", name, re.ASCII):
        raise LaggardError(
            f"{name[:40]!r} cannot name a baseline; use letters, digits and -, or a path ending in {BASELINE_SUFFIX}"
        )
    return data_dir / "baselines" / (name.removeprefix("@") + BASELINE_SUFFIX)


def write_baseline(path: Path, timings: Timings) -> None:
    packed = gzip.compress(msgspec.json.encode(pack(timings)), compresslevel=6, mtime=0)
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            file.write(packed)
    except BaseException:
        path.unlink()
        raise


def read_baseline(path: Path) -> Timings:
    if not path.is_file():
        others = sorted(each.stem for each in path.parent.glob(f"*{BASELINE_SUFFIX}"))[:10]
        beside = f", or give one of {', '.join(others)}" if others else ""
        raise LaggardError(f"{path}: no such baseline; pin it with `laggard compare --pin NAME SIDE`{beside}")
    try:
        with gzip.open(path) as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise LaggardError(f"{path}: over {MAX_BYTES >> 20} MiB unpacked, which no baseline is; pin it again")
        return unpack(msgspec.json.decode(text), str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError):
        raise LaggardError(f"{path}: cut off, or not a baseline; copy it again, or pin it again") from None
