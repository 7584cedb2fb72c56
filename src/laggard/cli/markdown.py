"""Markdown in which text stays text, and that also reads well unrendered."""

import re
from collections.abc import Sequence

from laggard.runtime.escaping import plain

_CODE = re.compile(r"(`[^`|]+`)")
# An underscore inside a word, and a `<` before a space, mean nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]&~|]|<(?!=? )|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+#>=]", re.IGNORECASE)


def as_text(text: str) -> str:
    """Code spans are kept, since nothing in one is markup. A zero-width space keeps a name from mentioning anyone."""
    pieces = _CODE.split(plain(text))
    pieces[::2] = [_MARKUP.sub(r"\\\g<0>", piece).replace("@", "@\u200b") for piece in pieces[::2]]
    return "".join(pieces)


def table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The first row has the headings. The cells are Markdown already."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if n < text_columns else ":") for n, width in enumerate(widths)]
    cells = (
        (cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(row))
        for row in (rows[0], rule, *rows[1:])
    )
    return [f"| {' | '.join(row)} |" for row in cells]
