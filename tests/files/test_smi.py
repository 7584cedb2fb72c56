from zoneinfo import ZoneInfo

import pytest

from laggard.errors import LaggardError
from laggard.records.throttle import throttle_reasons
from tests.support.logs import figures, read_log

T_NS = 1_777_515_794 * 10**9
HEADER = (
    "timestamp, index, clocks.current.sm [MHz], power.draw [W], memory.used [MiB], temperature.memory, "
    "clocks_throttle_reasons.sw_power_cap, clocks_throttle_reasons.hw_slowdown, "
    "clocks_event_reasons_counters.sw_power_cap [us]\n"
)
ROWS = (
    "2026/04/30 11:23:14.000, 0, 1410 MHz, 299.50 W, 2 MiB, N/A, Active, Not Active, 7 us\n"
    "2026/04/30 11:23:14.001, 1, 1980, [Not Supported], 2, 50, [N/A], [N/A], [N/A]\n"
)
BY_NUMBER = {"start": "2", "end": "3", "output_tokens": "4", "time": "1", "gpu": "2", "power": "3"}
BY_NUMBER |= {"temperature": "4", "sm_clock": "5", "utilization": "6"}
XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
<timestamp>Thu Apr 30 02:23:14 2026</timestamp><attached_gpus>1</attached_gpus>
<gpu id="00000000:01:00.0"><uuid>GPU-1</uuid><product_name>A100</product_name>
<clocks_event_reasons><clocks_event_reason_hw_thermal_slowdown>Active</clocks_event_reason_hw_thermal_slowdown>
</clocks_event_reasons>
<gpu_power_readings><power_draw>67.03 W</power_draw></gpu_power_readings>
<clocks><sm_clock>1275 MHz</sm_clock></clocks><utilization><gpu_util>N/A</gpu_util></utilization>
<processes><process_info><pid>7</pid><process_name>a & b</process_name><used_memory>1 MiB</used_memory></process_info>
</processes></gpu>
</nvidia_smi_log>
"""


def test_csv_is_read_with_or_without_units_and_under_repeated_headers(tmp_path):
    rows, file = read_log(tmp_path, (HEADER + ROWS) * 2, ZoneInfo("Asia/Tokyo"))
    first, second = rows[2:]
    assert (first.t_ns, first.uuid, first.sm_clock_mhz, first.power_w) == (T_NS, "gpu0", 1410, 299.5)
    assert (first.memory_used_bytes, first.memory_temperature_c, first.power_cap_ns_total) == (2 << 20, None, 7000)
    assert throttle_reasons(first.throttle_mask) == ["sw_power_cap"]
    assert (second.uuid, second.sm_clock_mhz, second.power_w, second.throttle_mask) == ("gpu1", 1980, None, None)
    assert not file.skipped


def test_readings_without_a_time_are_put_where_the_file_was_saved(tmp_path):
    rows, file = read_log(tmp_path, "pci.bus_id, clocks_event_reasons.active\n00000000:01:00.0, 0x0000000000000044\n")
    assert (rows[0].uuid, rows[0].throttle_mask) == ("00000000:01:00.0", 0x44)
    assert rows[0].t_ns == pytest.approx(file.saved_ns, abs=10**9)
    assert any("no times" in note for note in file.notes)


def test_impossible_readings_and_error_lines_are_counted(tmp_path):
    rows, file = read_log(tmp_path, "index, power.draw [W]\n0, 70 W\n0, -3 W\n0, inf\nUnable to get the handle\n")
    assert (len(rows), file.skipped.total()) == (1, 3)


def test_one_set_of_flags_reads_a_request_log_and_a_gpu_log_without_headers(tmp_path):
    requests, _ = read_log(tmp_path, "1,1777515794.25,1777515800.5,100\n", **BY_NUMBER)
    (sample,), _ = read_log(tmp_path, "1777515794,1, 107.73, 55, 2625, 2\n", **BY_NUMBER)
    assert (figures(requests), requests[0].output_tokens) == ([6250], 100)
    assert (sample.t_ns, sample.index, sample.power_w, sample.sm_clock_mhz) == (T_NS, 1, 107.73, 2625)


def test_a_request_log_with_gpu_columns_is_still_a_request_log(tmp_path):
    rows, _ = read_log(tmp_path, "latency_ms,gpu_temp,power_w\n5,60,300\n")
    assert figures(rows) == [5]


def test_xml_is_read_across_drivers_and_documents(tmp_path):
    older = XML.replace("clocks_event", "clocks_throttle").replace("gpu_power", "power")
    rows, file = read_log(tmp_path, XML + older + XML[:300])
    first, second = rows
    assert first == second
    assert (first.t_ns, first.uuid, first.index, first.sm_clock_mhz, first.power_w) == (T_NS, "GPU-1", 0, 1275, 67.03)
    assert (throttle_reasons(first.throttle_mask), first.utilization_percent, first.pids) == (["hw_thermal"], None, [7])
    assert file.first_skipped == {"its document is cut off": "line 27"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (XML[:300], "line 6: cut off"),
        (XML.replace('SYSTEM "nvsmi_device_v12.dtd"', '[<!ENTITY e "x">]').replace("A100", "&e;"), "line 5: .*entity"),
    ],
    ids=["cut off", "entity"],
)
def test_unsound_xml_is_refused(tmp_path, text, cause):
    with pytest.raises(LaggardError, match=cause):
        read_log(tmp_path, text)


def test_every_public_gpu_file_is_read_whole(tmp_path, shared):
    for path in (shared / "public").glob("nvidia-smi-*/*"):
        rows, file = read_log(tmp_path, path.read_bytes())
        assert len(rows) == (path.read_text().count("\n") - 1 if path.suffix == ".csv" else 1)
        assert rows[0].memory_used_bytes and not file.skipped


def test_a_power_cap_shows_the_lower_clock_beside_the_higher_median(cli, shared):
    flags = [part for pair in BY_NUMBER.items() for part in ("--column", "=".join(pair))]
    folder = shared / "public/power-cap"
    capped, free = (
        cli("report", folder / f"load_{watts}w.csv", folder / f"power_{watts}w.csv", *flags, "--json").json()
        for watts in (300, 600)
    )
    assert [(run["requests"], round(run["latency_ms"]["e2e"]["p50"])) for run in (capped, free)] == [
        (1568, 6179),
        (2048, 4657),
    ]
    assert capped["gpus"][0]["sm_clock_mhz"]["max"] < free["gpus"][0]["sm_clock_mhz"]["min"]
