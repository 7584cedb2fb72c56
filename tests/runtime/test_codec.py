import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.errors import LaggardError
from laggard.records.rows import GpuSample, Records, Request, Step
from laggard.runtime import codec
from tests.support.rows import traffic

PACKED = codec.pack(codec.Batch("agent", 7, traffic(3)))


def test_a_batch_comes_back_as_it_was():
    assert codec.unpack(PACKED) == codec.Batch("agent", 7, traffic(3))


def test_bad_rows_are_left_out_one_by_one():
    good = Request("good", 1, 2)
    bad = [Request("a", 2, 1), Request("b", 1, 2, prompt_tokens=-1), Request("c" * 300, 1, 2), Request("d", 1, 2**64)]
    steps, gpus = [Step(1, 1, 2, join_ids=["a"])], [GpuSample(1, "GPU", power_w=float("nan"))]
    batch = codec.unpack(codec.pack(codec.Batch("agent", 1, Records([*bad, good], steps=steps, gpus=gpus))))
    assert (batch.records, len(batch.rejected)) == (Records([good]), 6)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PACKED[:-9], "cut off"),
        (zlib.compress(bytes(codec.MAX_BATCH_BYTES + 1), 1), "over 64 MiB"),
        (zlib.compress(msgspec.msgpack.encode({"version": 2})), "upgrade the collector"),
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
    assert len(batch.records) + len(batch.rejected) <= 6
    assert all(row.start_ns <= row.end_ns for row in batch.records.requests)
