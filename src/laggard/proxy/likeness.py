"""Most reads of a stream are one chunk that differs from the last only in its text. Those need no parsing."""

import re

MAX_BYTES = 2048
_STRING = rb'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++'  # Within its quotes, and not empty.
_is_string = re.compile(_STRING).fullmatch
# Of these fields, the dialects ask only whether they are empty.
_find_text = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking)": ?"(%b)"' % _STRING).search


class Likeness:
    """What surrounds the text of one chunk."""

    __slots__ = ("_after", "_before")

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before, self._after = before, after

    def fits(self, data: bytes) -> bool:
        start, size = data.find(b"\n") + 1, len(data)
        return (
            data.startswith(b"%x\r\n%b" % (size - start - 2, self._before))
            and data.endswith(self._after)
            and _is_string(data, start + len(self._before), size - len(self._after)) is not None
        )


def likeness_of(data: bytes) -> Likeness | None:
    """None unless it is one whole chunk with a text."""
    if len(data) > MAX_BYTES or not (text := _find_text(data)):
        return None
    likeness = Likeness(data[data.find(b"\n") + 1 : text.start(1)], data[text.end(1) :])
    return likeness if likeness.fits(data) else None
