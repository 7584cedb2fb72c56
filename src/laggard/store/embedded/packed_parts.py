"""Small parts are packed into one file each, whose length the engine does not check when it loads a table."""

import contextlib
import struct
from pathlib import Path

_HEAD = struct.Struct("<BQ")  # The format's version and the number of files. Each then has its name and its place.
_PLACE = struct.Struct("<QQ")  # Offset and size.
_KNOWN_VERSION = 0
_MAX_NAME_BYTES = 127  # A longer name's length would take two bytes.


def expose_torn_parts(folder: Path) -> None:
    """Call it before the tables are loaded. The engine then sets aside each packed part that is cut short."""
    for file in folder.glob("store/*/*/[0-9a]*/data.packed"):  # A finished part is named by a date or by `all`.
        with contextlib.suppress(OSError):
            if _is_cut_short(file):
                file.rename(file.with_suffix(".torn"))


def _is_cut_short(path: Path) -> bool:
    """A cut within the list of files is one that the engine finds by itself."""
    with path.open("rb") as file, contextlib.suppress(struct.error, IndexError):
        (version, count), size = _HEAD.unpack(file.read(_HEAD.size)), path.stat().st_size
        for _ in range(count if version == _KNOWN_VERSION else 0):
            if len(file.read(file.read(1)[0])) > _MAX_NAME_BYTES:
                break
            if sum(_PLACE.unpack(file.read(_PLACE.size))) > size:
                return True
    return False
