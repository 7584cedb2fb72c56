import pytest


def assert_same_report(stored, of_files, itl_error=0.01):
    """Equal, but for ITL, which the store keeps as a sketch."""
    _assert_same({**stored, "itl_percentiles": None}, {**of_files, "itl_percentiles": None}, "report", itl_error)


def _assert_same(left, right, path, itl_error):
    if isinstance(right, dict):
        assert left.keys() == right.keys(), path
        for key in right:
            _assert_same(left[key], right[key], f"{path}/{key}", itl_error)
    elif isinstance(right, list):
        assert len(left) == len(right), path
        for index, pair in enumerate(zip(left, right, strict=True)):
            _assert_same(*pair, f"{path}/{index}", itl_error)
    elif isinstance(right, float):
        sketch_error = 2 * itl_error if path.endswith("p99_over_p50") else itl_error
        assert left == pytest.approx(right, rel=max(sketch_error if "/itl/" in path else 0, 1e-6)), path
    else:
        assert left == right, path
