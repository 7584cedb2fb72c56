"""JSON objects as a table, with a dotted path as each column's name."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any

import msgspec

from laggard.files.file import File
from laggard.files.json_values import MAX_DEPTH, Path, json_values, leaves
from laggard.files.runs import run_name
from laggard.files.tables.batches import Line
from laggard.files.tables.fields import NS_IN, stem, unit_of
from laggard.files.tables.nested import RequestList, are_requests, has_outcomes, other_lists, request_lists
from laggard.files.tables.statistics import sums_up_requests
from laggard.files.tables.table import FileTable, Skip

MAX_PATHS = 10_000
_UNIT_KEYS = ("unit", "timeunit", "latencyunit")
_FAILURE_KEYS = ("errors", "failures", "failed", "failedrequests")
_LOOKED_AT = 20  # Lines or items, to tell whether they are the requests or hold them.


class JsonTable(FileTable):
    """Its names grow as it is read, and are whole once `sample` is."""

    def __init__(self, file: File, is_known: Callable[[str], bool]) -> None:
        super().__init__(file, [], headed=True, separator="")
        self._is_known, self._is_array = is_known, False
        self.first_paths: list[Path] = []  # Of its first value, lists and all, unless it holds the requests.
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
        if self._lists:
            self._is_array = True
            listed = ((name, record) for name, each in self._lists.items() for record in each.records)
            named = (record | {"run": name} if name and type(record) is dict else record for name, record in listed)
            return enumerate(named, 1)
        return self._top_level(skip)

    def _top_level(self, skip: Skip) -> Iterator[tuple[int, Any]]:
        values = json_values(self.file, skip)
        first = list(islice(values, 1))
        self._is_array = any(type(value) is list for _, value in first)
        if not self._is_array:
            return chain(first, values)
        items = (value if type(value) is list else [value] for _, value in chain(first, values))
        return enumerate(chain.from_iterable(items), 1)

    @cached_property
    def _lists(self) -> dict[str, RequestList]:
        """By the name of its run. There are none if the lines or items are the requests themselves."""
        unread: list[tuple[int, str]] = []
        rest = (value for _, value in self._top_level(lambda line, why: unread.append((line, why))))
        values = list(islice(rest, _LOOKED_AT))
        self.first_paths = [path for value in values[:1] for path, _ in islice(leaves(value, ()), MAX_PATHS) if path]
        if len(values) == 1:
            found = list(request_lists(values[0])) or other_lists(values[0])
        elif are_requests(values) or not any(any(request_lists(value)) for value in values):
            return {}
        else:
            found = [each for at, value in enumerate(chain(values, rest)) for each in request_lists(value, (at,))]
        whole = [each for each in found if not each.is_partial]
        if not whole and (not found or sums_up_requests(self.first_paths)):
            return {}
        for key in dict.fromkeys(each.key for each in found if each.is_partial and whole):
            self.file.note_once(f"The list `{key[:60]}` was left out, as warm-up or as a selection.")
        found = whole or found
        for line, why in unread:
            self.file.skip(f"line {line}", why)
        found = [self._with_failures(each) for each in found if stem(each.key) not in _FAILURE_KEYS] or found
        self.first_paths = []
        stated = (unit_of(str(value)) for key, value in found[0].parent.items() if stem(key) in _UNIT_KEYS)
        self.unit = next((unit for unit in stated if unit in NS_IN), "")
        if len({each.key for each in found}) > 1 or not whole:
            return self._chosen({".".join(map(str, each.path))[:200]: each for each in found})
        if key := found[0].key:
            self.file.note_once(f"Its requests are in `{key[:60]}`.")
        names = [run_name(at, each.parent, each.path[:-1]) for at, each in enumerate(found)]
        return dict(zip(names if len(found) > 1 else [""], found, strict=True))

    def _with_failures(self, requests: RequestList) -> RequestList:
        """Requests that say how they ended may already include those in a list of failures beside them."""
        failed = []
        for key, value in requests.parent.items():
            if type(value) is list and stem(key) in _FAILURE_KEYS and any(type(each) in (dict, str) for each in value):
                if has_outcomes(requests.records) or not all(value):
                    self.file.note_once(f"The list `{key[:60]}` was not read, so failures may be missing.")
                else:
                    self.file.note_once(f"Its failed requests are in `{key[:60]}`.")
                    failed += [(each if type(each) is dict else {}) | {"error": True} for each in value]
        return requests._replace(records=requests.records + failed)

    def _chosen(self, lists: dict[str, RequestList]) -> dict[str, RequestList]:
        """Lists under different keys may be of different things, so they are not pooled."""
        if (choice := self.file.options.run) in lists:
            return {str(choice): lists[str(choice)]}
        named = ", ".join(f"{name} ({len(each.records):,})" for name, each in islice(lists.items(), 10))
        raise self.refusal(
            f"these lists may each hold its requests, or only some of them: {named}; "
            "choose one with --run NAME, or for `compare` with FILE,run=NAME"
        )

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
