import random

from laggard.records.latency import measure
from laggard.records.rows import INSTANTS, OUTCOMES, UNTIMED, Request
from laggard.records.shapes import shape_of
from laggard.store.write import arrow_table

COUNTS = ("prompt_tokens", "output_tokens", "request_bytes", "http_status", "max_gap_ns", "collective_ns")
RARE = ("inputs_ready_ns", "outputs_ready_ns", "prefill_start_ns", "attempt_ns")


def any_request(rng):
    """Marks are missing, equal, out of order or outside the request."""
    origin_ns, missing = rng.choice([0, 1_800_000_000 * 10**9]), rng.choice([0.1, 0.5, 0.9])
    row = Request("r", origin_ns + rng.choice([0, 2]), origin_ns + rng.randrange(2, 30), rng.choice(OUTCOMES))
    row.observer, row.engine_ids = rng.choice(["server", "client"]), ["e"] * rng.randrange(3)
    row.finish_reason = UNTIMED if rng.random() < 0.05 else ""
    times = rng.choices(range(25), k=len(INSTANTS) - 2)
    for name, t_ns in zip(INSTANTS[2:], sorted(times) if rng.random() < 0.6 else times, strict=True):
        setattr(row, name, None if rng.random() < (0.8 if name in RARE else missing) else origin_ns + t_ns)
    for name in COUNTS:
        setattr(row, name, rng.choice([None, None, 0, 1, 7, 128, 2047, 1 << 25]))
    return row


def test_a_table_is_measured_as_each_of_its_requests_is():
    rng = random.Random(1)
    rows = [any_request(rng) for _ in range(5000)]
    table = arrow_table("requests", rows)
    for row, stored in zip(
        rows, table.select(range(len(Request.__slots__), table.num_columns)).to_pylist(), strict=True
    ):
        assert (stored.pop("prompt_bucket"), stored.pop("output_bucket")) == shape_of(row), row
        assert stored == {f"{name}_ms": ms for name, ms in measure(row).items()}, row
