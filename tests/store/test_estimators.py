"""The estimators in SQL give the figures of those in Python."""

import numpy as np
import pytest

from laggard.records.counting import over_in_sketch
from laggard.records.sketch import quantiles_ns, sketch
from laggard.store import estimators

SAMPLES = {
    "one value": [7.0],
    "one outlier": [100.0] * 99 + [5000.0],
    "a long tail": np.random.default_rng(0).lognormal(3, 2, 501).tolist(),
}
LEVELS = (0.5, 0.9, 0.99)


@pytest.mark.parametrize("database", ["embedded"], indirect=True)
def test_sql_and_python_agree(database):
    for name, ms in SAMPLES.items():
        values = f"(SELECT arrayJoin({ms}) AS ms)"
        [exact] = database.rows(f"SELECT {', '.join(estimators.exact(level, 'ms') for level in LEVELS)} FROM {values}")
        assert list(exact) == pytest.approx(np.quantile(ms, LEVELS)), name

        bins = sketch(each * 1e6 for each in ms)
        binned = f"(SELECT toInt64({estimators.sketch_bin('ms')}) AS bin, count() AS n FROM {values} GROUP BY bin)"
        assert dict(database.rows(f"SELECT bin, n FROM {binned}")) == bins, name

        figures = ", ".join(estimators.from_sketch(level, "bin", "n") for level in LEVELS)
        [sketched] = database.rows(f"SELECT {figures} FROM {binned}")
        assert list(sketched) == pytest.approx([ns / 1e6 for ns in quantiles_ns(bins, LEVELS)]), name

        with_a_null = f"(SELECT arrayJoin(arrayPushBack({ms}, NULL)) AS ms)"
        of_too_many = estimators.several(LEVELS, "ms", estimators.EXACT_BELOW_ROWS)
        assert database.rows(f"SELECT {of_too_many} FROM {with_a_null}")[0][0] == pytest.approx(sketched), name

        over = estimators.sketch_count_from("50", str(list(bins)), str(list(bins.values())))
        assert database.rows(f"SELECT {over}")[0][0] == over_in_sketch(bins, 50), name
