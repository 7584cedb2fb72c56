"""Rows as a list for each field, which is how batches are packed, checked and stored."""

import dataclasses
from collections.abc import Sequence
from copy import copy
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, Self


@dataclasses.dataclass
class ColumnSet:
    """Rows of one type. Most fields are the same in all rows of a batch, and then their list has only one value."""

    row_type: Any
    length: int
    values: dict[str, list[Any]]  # For every field, in their order.

    @classmethod
    def of(cls, row_type: Any, rows: Sequence[Any]) -> Self:
        values = {name: _shortened(list(map(get, rows))) for name, get in _getters(row_type).items()}
        return cls(row_type, len(rows), values)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, name: str) -> list[Any]:
        """A value for each row."""
        values = self.values[name]
        return values if len(values) == self.length else values * self.length

    def only(self, chosen: Sequence[bool]) -> Self:
        values = {name: each if len(each) == 1 else [*compress(each, chosen)] for name, each in self.values.items()}
        return type(self)(self.row_type, sum(chosen), values)

    def rows(self) -> list[Any]:
        """No two share a list or a table."""
        columns = (
            map(copy, self[name]) if len(values) == 1 and isinstance(values[0], list | dict) else self[name]
            for name, values in self.values.items()
        )
        return list(map(self.row_type, *columns))


@cache
def _getters(row_type: Any) -> dict[str, Any]:
    return {field.name: attrgetter(field.name) for field in dataclasses.fields(row_type)}


def _shortened(values: list[Any]) -> list[Any]:
    return values[:1] if values and values[0] == values[-1] and values.count(values[0]) == len(values) else values
