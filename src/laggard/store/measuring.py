"""The columns that the store works out for an Arrow table of requests."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laggard.records.latency import PER_REQUEST
from laggard.runtime.measuring import NULL, Array, measure_all, shapes_of


def measured(requests: Any) -> dict[str, Any]:
    """The columns `ttft_ms` and so on, `prompt_bucket` and `output_bucket`."""
    ms, unmeasured = measure_all(rows := _Requests(requests)), np.full(len(requests), np.nan)
    columns = {f"{name}_ms": pa.array(own := ms.get(name, unmeasured), mask=np.isnan(own)) for name in PER_REQUEST}
    return columns | dict(zip(("prompt_bucket", "output_bucket"), map(pa.array, shapes_of(rows)), strict=True))


class _Requests:
    def __init__(self, table: Any) -> None:
        self._table = table
        self.ints: Callable[[str], Array] = cache(lambda name: table[name].fill_null(NULL).to_numpy())

    def counts(self, name: str) -> Array:
        return np.asarray(pc.list_value_length(self._table[name]))

    def equal(self, name: str, text: str) -> Array:
        return np.asarray(pc.equal(self._table[name], text))
