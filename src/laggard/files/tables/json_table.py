"""JSON objects as a table, with a dotted path as each column's name."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from laggard.files.file import File
from laggard.files.json_values import json_values
from laggard.files.tables.table import FileTable, Line, Skip

MAX_DEPTH = 6
MAX_PATHS = 10_000
_WRAPPERS = ("requests", "records", "results", "rows", "logs", "items", "data")


class JsonTable(FileTable):
    """Its names grow as it is read, and are whole once `sample` is."""

    def __init__(self, file: File, is_known: Callable[[str], bool]) -> None:
        super().__init__(file, [], headed=True, separator="")
        self._is_known, self._is_array = is_known, False
        self._paths: dict[str, int | None] = {}  # All that were seen; those that are kept have their column's place.

    def all_names(self) -> list[str]:
        return list(self._paths)

    def place(self, line: int) -> str:
        return f"record {line}" if self._is_array else super().place(line)

    def rows(self, skip: Skip = lambda line, why: None) -> Iterator[Line]:
        for line, record in self._records(skip):
            if type(record) is dict:
                cells = [""] * len(self.names)
                self._fill(cells, record, "", 1)
                yield line, cells
            else:
                skip(line, "it is not a JSON object")

    def _records(self, skip: Skip) -> Iterator[tuple[int, Any]]:
        count = 0
        for position, (line, value) in enumerate(json_values(self.file, skip)):
            if position == 0 or self._is_array:
                value = _unwrapped(value)
                self._is_array |= type(value) is list
            if not self._is_array:
                yield line, value
                continue
            for record in value if type(value) is list else [value]:
                count += 1
                yield count, record

    def _fill(self, cells: list[str], record: dict[str, Any], prefix: str, depth: int) -> None:
        paths = self._paths
        for key, value in record.items():
            path = prefix + key
            if type(value) is dict:
                if depth < MAX_DEPTH:
                    self._fill(cells, value, f"{path}.", depth + 1)
                if key.lower() not in ("error", "exception"):
                    continue
                value = any(value.values())
            at = paths[path] if path in paths else self._add(path, cells)
            if at is not None and value is not None:
                cells[at] = value if type(value) is str else _list_text(value) if type(value) is list else str(value)

    def _add(self, path: str, cells: list[str]) -> int | None:
        if len(self._paths) >= MAX_PATHS:
            raise self.refusal(f"over {MAX_PATHS:,} different keys; save only those with times, counts and labels")
        self._paths[path] = len(self.names) if self._is_known(path) else None
        if self._paths[path] is not None:
            self.names.append(path)
            cells.append("")
        return self._paths[path]


def _list_text(values: list[Any]) -> str:
    try:
        return msgspec.json.encode(values).decode() if values else ""
    except (RecursionError, UnicodeError):
        return "[?]"


def _unwrapped(value: Any) -> Any:
    """The list in a document such as {"requests": [...]}."""
    lists = [value.get(key) for key in _WRAPPERS] if type(value) is dict else []
    return next((found for found in lists if type(found) is list and found and type(found[0]) is dict), value)
