"""Most chunks of a stream differ from the last only in their text. Those need no parsing."""

import re

MAX_BYTES = 2048
MAX_SIZES = 32
_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++'  # Within its quotes, and not empty.
_string_at, _is_string = re.compile(_STRING).match, re.compile(_STRING).fullmatch
# Of these fields, the dialects ask only whether they are empty.
_find_text = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking)": ?"(%b)"' % _STRING).search


class ChunkTemplate:
    """The bytes before and after the text of one chunk."""

    __slots__ = ("_after", "_before", "_heads")

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before, self._after = before, after
        self._heads: dict[int, bytes] = {}  # By the size of a whole chunk: all that comes before its text.

    def count(self, data: bytes) -> int:
        """How many chunks `data` holds, if all are whole and fit the template. Otherwise 0."""
        after, size = self._after, len(data)
        head = self._heads.get(size)
        if head and data.startswith(head) and data.endswith(after) and _is_string(data, len(head), size - len(after)):
            return 1
        before, at, chunks = self._before, 0, 0
        while at < size:
            start = data.find(b"\n", at) + 1
            if not (text := _string_at(data, start + len(before))) or not data.startswith(after, text.end()):
                return 0
            end = text.end() + len(after)
            if not data.startswith(b"%x\r\n%b" % (end - start - 2, before), at):
                return 0
            at, chunks = end, chunks + 1
        if chunks == 1 and len(self._heads) < MAX_SIZES:
            self._heads[size] = data[: start + len(before)]
        return chunks


def template_of(data: bytes) -> ChunkTemplate | None:
    """None unless `data` is one whole chunk that has text."""
    if len(data) > MAX_BYTES or not (text := _find_text(data)):
        return None
    template = ChunkTemplate(data[data.find(b"\n") + 1 : text.start(1)], data[text.end(1) :])
    return template if template.count(data) == 1 else None
