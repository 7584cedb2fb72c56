import pytest


def assert_same_report(stored, of_files):
    """Equal, but for ITL, which the store keeps as a sketch."""
    _assert_same({**stored, "itl_percentiles": None}, {**of_files, "itl_percentiles": None}, "report")


def _assert_same(left, right, path):
    if isinstance(right, dict):
        assert left.keys() == right.keys(), path
        for key in right:
            _assert_same(left[key], right[key], f"{path}/{key}")
    elif isinstance(right, list):
        assert len(left) == len(right), path
        for index, pair in enumerate(zip(left, right, strict=True)):
            _assert_same(*pair, f"{path}/{index}")
    elif isinstance(right, float):
        sketch_error = 0.02 if path.endswith("p99_over_p50") else 0.01
        assert left == pytest.approx(right, rel=sketch_error if "/itl/" in path else 1e-6), path
    else:
        assert left == right, path
