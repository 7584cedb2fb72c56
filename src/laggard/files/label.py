"""Makes a label of a value from a file."""

import re
import unicodedata

from laggard.files.tables.table import is_missing
from laggard.records.rows import MAX_LABEL_CHARS

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m")


def label(value: object) -> str:
    text = value[: 2 * MAX_LABEL_CHARS].strip() if isinstance(value, str) else ""
    if not (text.isascii() and text.isprintable()):
        letters = unicodedata.normalize("NFC", _TERMINAL_CODES.sub("", text))
        text = "".join(" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in letters).strip()
    return "" if is_missing(text) else text[:MAX_LABEL_CHARS]
