"""The arithmetic and wording that need no library."""

import ctypes
import struct

import pynvml
import pytest

from laggard.agent.gpu_probes import notes, nvml
from laggard.agent.gpu_probes.probes import PROBES


@pytest.mark.parametrize(
    ("version", "ids"),
    [
        ("", [74, 76, 75]),
        ("535.54.03", [74, 76, 75]),
        ("575.51.03", [74, 76, 251, 252, 253]),
        ("580.65.06", [74, 76, 251, 252, 253]),
        ("580.76.05", [74, 76, 75]),
        ("580.105.08", [74, 76, 269, 270, 271]),
        ("595.84", [74, 76, 269, 270, 271]),
    ],
)
def test_field_ids_by_driver(version, ids):
    assert list(nvml.throttle_counter_ids(version).values()) == ids


@pytest.mark.parametrize(
    ("value_type", "member", "value", "expected"),
    [
        (0, "dVal", 41.0, 41),
        (0, "dVal", float("nan"), None),
        (0, "dVal", float("inf"), None),
        (1, "uiVal", 41, 41),
        (1, "uiVal", 2**32 - 1, None),
        (3, "ullVal", 2**32 - 1, 2**32 - 1),
        (3, "ullVal", 2**64 - 1, None),
        (4, "sllVal", -2, None),
        (5, "siVal", -2, None),
        (6, "usVal", 41, 41),
        (99, "ullVal", 0, None),
    ],
)
def test_a_value_is_read_by_its_type(value_type, member, value, expected):
    union = pynvml.c_nvmlValue_t(ullVal=0xABABABABABABABAB)
    setattr(union, member, value)
    assert nvml.decode_field(value_type, struct.unpack("=Q", union)[0]) == expected


def test_the_field_layout_is_the_bindings():
    field = pynvml.c_nvmlFieldValue_t(1, 2, 3, 4, 5, 6, pynvml.c_nvmlValue_t(ullVal=7))
    assert nvml._FIELD.size == ctypes.sizeof(field)
    assert nvml._FIELD.unpack(field) == (1, 2, 5, 6, 7)


def test_every_line_is_a_short_whole_sentence():
    uuid = "GPU-" + "0" * 36
    everything = {index: {probe.label: notes.UNSUPPORTED for probe in PROBES} for index in range(15)} | {15: {}}
    (crowded,) = notes.gaps(everything)
    assert crowded.endswith(" more.")
    errors = [pynvml.NVMLError(code) for code in (4, 9, 12, 18, 999)] + [OSError("x" * 500)]
    lines = [crowded, notes.NO_GPUS, notes.START_HUNG, notes.lost(15, uuid), notes.hung(15, uuid)]
    lines += [notes.start_failed(error) for error in errors] + [notes.unopened(15, error) for error in errors]
    assert [line for line in lines if len(line) > 250 or not line.endswith(".")] == []
