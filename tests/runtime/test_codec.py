import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.records.rows import GpuSample, Records, Request, Step
from laggard.runtime import codec
from tests.support.batches import pack_by_row
from tests.support.rows import traffic

PACKED = codec.pack(codec.Batch("agent", 7, traffic(3)))


def test_a_batch_comes_back_as_it_was():
    assert codec.unpack(PACKED) == codec.Batch("agent", 7, traffic(3))


@pytest.mark.parametrize(("pack", "too_large"), [(codec.pack, 2**64), (pack_by_row, 2**63)])
def test_bad_rows_are_left_out_one_by_one(pack, too_large):
    good = Request("good", 1, 2)
    bad = [
        Request("a", 2, 1),
        Request("b", 1, 2, prompt_tokens=-1),
        Request("c" * 300, 1, 2),
        Request("d", 1, too_large),
    ]
    steps, gpus = [Step(1, 1, 2, join_ids=["a"])], [GpuSample(1, "GPU", power_w=float("nan"))]
    batch = codec.unpack(pack(codec.Batch("agent", 1, Records([*bad, good], steps=steps, gpus=gpus))))
    assert (batch.records, len(batch.rejected)) == (Records([good]), 6)


def test_one_value_stands_for_all_rows_and_a_column_may_be_absent_or_unknown():
    times = {"start_ns": [1], "end_ns": [2, 3], "later": [0]}
    records = {
        "requests": [2, {"id": ["r"], "gpus": [["GPU"]], "route": ["/a?key=1"], **times}],
        "running": [2, times],
        "legs": [2, {"id": ["r"], "outcome": ["lost"], **times}],
    }
    batch = codec.unpack(zlib.compress(msgspec.msgpack.encode({"version": 2, "records": records})))
    assert batch.records == Records([Request("r", 1, end_ns, gpus=["GPU"], route="/a") for end_ns in (2, 3)])
    assert batch.records.requests[0].gpus is not batch.records.requests[1].gpus
    assert [why.split(": ")[:2] for why in batch.rejected] == [["running", "id"]] * 2 + [["legs", "outcome"]] * 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PACKED[:-9], "cut off"),
        (zlib.compress(bytes(codec.MAX_BATCH_BYTES + 1), 1), "over 64 MiB"),
        (zlib.compress(msgspec.msgpack.encode({"version": codec.BATCH_VERSION + 1})), "upgrade the collector"),
    ],
    ids=["torn", "bomb", "newer"],
)
def test_a_bad_envelope_names_its_cause(data, cause):
    with pytest.raises(LaggardError, match=cause):
        codec.unpack(data)


@given(st.integers(0, len(zlib.decompress(PACKED)) - 1), st.binary(min_size=1, max_size=4))
def test_damage_is_refused_or_counted(position, noise):
    body = zlib.decompress(PACKED)
    try:
        batch = codec.unpack(zlib.compress(body[:position] + noise + body[position + len(noise) :]))
    except LaggardError:
        return
    assert len(batch.records.requests) <= 3
    assert all(row.start_ns <= row.end_ns for row in batch.records.requests)
