"""Looks for a marker in all that Laggard keeps or sends, packed or not."""

import base64
import re
import zlib
from contextlib import closing, suppress

from laggard.store.database import Database

SECRET = "marker7f3a91"  # One word, so that no filter for labels takes it for anything else.
CONTROL = "control5c2e48"  # Given as a label, so a search that works finds it.
_PACKED = re.compile(rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]")


def holds(data, marker):
    """As it is, in base64 at any alignment, or inside a gzip or zlib stream that begins anywhere."""
    word = marker.encode()
    spellings = [word, word.hex().encode(), *(base64.b64encode(bytes(n) + word)[4:-4] for n in range(3))]
    if any(spelling in data for spelling in spellings):
        return True
    for start in _PACKED.finditer(data):
        with suppress(zlib.error):
            if holds(zlib.decompressobj(wbits=47).decompress(memoryview(data)[start.start() :]), marker):
                return True
    return False


def files(folder):
    found = {}
    for path in folder.rglob("*"):
        with suppress(OSError):  # A folder, a socket, or a batch that has just been shipped.
            found[str(path.relative_to(folder))] = path.read_bytes()
    return found


def tables(folder):
    """Every column of every table of an embedded store that is closed. Its files are compressed."""
    with closing(Database.embedded(folder)) as database:
        sql = "SELECT table, groupArray(name) FROM system.columns WHERE database = currentDatabase() GROUP BY table"
        found = {}
        for table, columns in database.rows(sql):
            cells = ", ".join(f"hex(ifNull(toString(`{column}`), ''))" for column in columns)
            rows = database.rows(f"SELECT {cells} FROM `{table}`")
            found[table] = b"\n".join(bytes.fromhex(cell) for row in rows for cell in row)
        return found


def places_with(marker, **kinds):
    """Each kind of place is bytes by name."""
    return {f"{kind} {name}" for kind, own in kinds.items() for name, data in own.items() if holds(data, marker)}


def kinds_of(places):
    return {place.split()[0] for place in places}
