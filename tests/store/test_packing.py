"""A packed column gives back every value, and takes no room where its guess is right."""

import random
from dataclasses import replace

import pyarrow as pa

from laggard.records.latency import PER_REQUEST
from laggard.records.rows import Request
from laggard.store.schema.packing import SUFFIX, Usually
from laggard.store.schema.tables import SCHEMA
from laggard.store.write import arrow_table

ROWS = 300


def drawn(rng, kind, row_id):
    if kind.startswith("Array("):
        return [drawn(rng, kind[6:-1], row_id) for _ in range(rng.randrange(4))]
    if kind.startswith("Nullable(") and rng.random() < 0.3:
        return None
    if "Int64" in kind:
        return rng.choice([0, 1, 2, rng.randrange(10**7), 2 * 10**18 + rng.randrange(10**9), 2**63 - 1, -(2**63)])
    if "Float64" in kind:
        return rng.choice([round(rng.random() * 1e4, rng.randrange(8)), rng.gauss(), 0.0, 1e-6, 1e300, 1e-300, 2.0**52])
    return rng.choice(["", "+", "=é", row_id, f"{row_id}-0-ü", row_id[:-1]])


def test_any_value_comes_back_as_it_was(database):
    rng = random.Random(0)
    ids = ["é" * rng.randrange(12) + str(n) for n in range(ROWS)]
    for table in (SCHEMA[name] for name in ("legs", "running", "verdicts", "steps", "ranks")):
        integers = [
            name
            for name in table.columns
            if name.endswith(("_ns", "output_tokens")) and "Array" not in table.columns[name]
        ]
        names = dict.fromkeys((*integers, *table.packed))
        given = {name: [drawn(rng, table.type_of(name), each) for each in ids] for name in names}
        given |= {"nth": list(range(ROWS)), **({"id": ids} if "id" in table.columns else {})}
        database.insert(table.name, pa.table(given).slice(1))  # Its lists do not begin at the start of their buffers.
        rows = database.rows(f"SELECT {', '.join(given)} FROM {table.name} ORDER BY nth")
        assert dict(zip(given, map(list, zip(*rows, strict=True)), strict=True)) == {
            name: values[1:] for name, values in given.items()
        }


def test_the_latencies_of_usual_requests_are_worked_out_and_not_stored(database):
    marks = ("submitted", "first_scheduled", "first_token", "first_chunk", "last_token", "frontend_done")
    times = {f"{mark}_ns": 10**18 + 1_234_567 * n**3 for n, mark in enumerate(marks, 1)}
    streamed = Request("a", 10**18, 10**18 + 987_654_321, output_tokens=8, max_gap_ns=71, collective_ns=33, **times)
    queued = Request("b", 10**18, 10**18 + 987_654_321, "running", submitted_ns=10**18 + 3, queued_ns=10**18 + 7)
    decoding = replace(
        streamed, id="c", outcome="running", output_tokens=None, last_token_ns=None, frontend_done_ns=None
    )
    given = arrow_table("running", [streamed, queued, decoding])
    database.insert("running", given)

    latencies = [f"{name}_ms" for name in PER_REQUEST]
    assert database.arrow(f"SELECT {', '.join(latencies)} FROM running ORDER BY id").to_pydict() == {
        name: given[name].to_pylist() for name in latencies
    }
    guessed = [name for name, way in SCHEMA["running"].packed.items() if isinstance(way, Usually)]
    kinds = ", ".join(f"groupUniqArray(toString({name}{SUFFIX}))" for name in guessed)
    assert dict(zip(guessed, database.rows(f"SELECT {kinds} FROM running_rows")[0], strict=True)) == {
        name: ["nan"] for name in guessed
    }
