"""The SDK, through a real agent and collector."""

import os
import socket
import time

from lab.process import Laggard, eventually
from laggard.records import wire
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder
from tests.nvml.standin import StandIn


def socket_of(laggard):
    return Settings(data=str(laggard.data)).socket_path


def serve(recorder, rank, name):
    with recorder.request(name, tenant="acme", prompt_tokens=9) as request:
        request.phase("queue")
        for tokens in (9, 1, 1):
            with recorder.step({name: tokens}, prefill=[name] * (tokens > 1)) as step, rank.step(step.number):
                time.sleep(0.002)
            request.chunk()
        request.phase("network")


def report_with(laggard, requests):
    return eventually(lambda: (report := laggard.client.get("report"))["requests"] >= requests and report)


def test_any_engine_gets_phases_ranks_and_its_gpu(tmp_path, cli):
    gpus = StandIn(tmp_path / "nvml", gpus=2)
    gpus.set(1, temperature_c=91, sm_clock_mhz=900, throttle_mask=0x20, pids=[os.getpid()])
    with Laggard(tmp_path, env=gpus.env) as laggard:
        laggard.wait_for_log("laggard: up.")
        recorder = Recorder(socket=socket_of(laggard), engine="mine", model="m")
        rank = recorder.rank(0, device="xpu")  # It cannot name its GPU, so NVML's process list must.
        eventually(lambda: any(process["gpu"] for process in laggard.rows("processes")))
        gpus.set(1, xid=79)
        for number in range(10):
            serve(recorder, rank, f"r{number}")
        recorder.waited("r9", "adapter", now_ns := time.monotonic_ns(), now_ns + 5, subject="a")
        recorder.close()

        report = report_with(laggard, 10)
        [wait] = eventually(lambda: laggard.rows("waits"))
        assert (wait["sequence"], wait["kind"], wait["subject"]) == ("r9", "adapter", "a")
        assert wait["end_ns"] - wait["start_ns"] == 5
        assert {"frontend", "queue", "prefill", "decode", "network"} <= report["latency_ms"].keys()
        assert (report["latency_ms"]["itl"]["count"], report["network"], report["dropped"]) == (20, "server-side", {})
        assert [(rank["steps"], rank["gpu"], rank["step_ms"]) for rank in report["ranks"]] == [
            (30, gpus.uuids[1], None)
        ]
        hot = report["gpus"][1]
        assert (hot["uuid"], hot["ranks"], hot["trouble"]) == (gpus.uuids[1], [0], ["xid 79", "sw_thermal"])
        assert (hot["temperature_c"]["max"], hot["sm_clock_mhz"]["min"]) == (91, 900)
        assert hot["throttled_ms"]["sw_thermal"] > 0
        assert {tuple(row["gpus"]) for row in laggard.rows("requests")} == {(gpus.uuids[1],)}
        assert "xid 79, sw_thermal" in cli("report", laggard.url).out

        assert cli("export", tmp_path / "out", "--collector", laggard.url).code == 0
    from_files = cli("report", tmp_path / "out", "--json").json()
    assert from_files["latency_ms"] == report["latency_ms"] | {"itl": from_files["latency_ms"]["itl"]}
    assert (from_files["ranks"], from_files["gpus"][1]["trouble"]) == (report["ranks"], hot["trouble"])


def test_the_spool_rides_out_a_dead_collector(up):
    recorder = Recorder(socket=socket_of(up))
    rank = recorder.rank(0)
    serve(recorder, rank, "before")
    report_with(up, 1)
    up.part("collector").kill()
    serve(recorder, rank, "during")
    recorder.close()
    up.wait_for_log("the collector stopped; starting it again")
    up.wait_until(up.client.is_up)
    assert report_with(up, 2)["dropped"] == {}
    assert [row["id"] for row in up.rows("requests")] == ["before", "during"]


def test_torn_and_malformed_records_are_counted_and_spoil_no_other(up, cli):
    opened = wire.Opened(1, "good", time.monotonic_ns(), "", "", "", 1, (), None)
    good = wire.Ended(opened, wire.Chunks(1, 0, (), ()), time.monotonic_ns(), "completed")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(socket_of(up)))
        connection.sendall(b'[["end", [1, 2\n' + b"[" * 100_000 + b"\n" + b"x" * (wire.MAX_LINE_BYTES * 2) + b"\n")
        connection.sendall(b'[["newer", []], ["step", ["wrong"]]]\n')
        connection.sendall(wire.line([good._replace(output_tokens=-1), good._replace(max_tokens=2**70), good]))
        connection.sendall(b'[["pause", ["gc"')
    assert report_with(up, 1)["dropped"] == {"unreadable": 6, "collector": 2}
    assert [row["id"] for row in up.rows("requests")] == ["good"]
    assert "as torn or malformed: 6" in cli("doctor", "--data", up.data, "--port", up.port).out


def test_recording_stays_off_through_a_restart_of_the_agent(up, cli):
    assert cli("recording", "off", "--data", up.data).out == "Recording is off.\n"
    up.part("agent").kill()
    recorder = Recorder(socket=socket_of(up))
    eventually(lambda: not recorder.on)
    eventually(lambda: "Recording is off" in str(up.client.get("report")["not_visible"]))
    assert cli("recording", "on", "--data", up.data).out == "Recording is on.\n"
    eventually(lambda: recorder.on)
    recorder.close()


def test_no_request_comes_after_the_heartbeat_that_passes_its_end(up):
    recorder = Recorder(socket=socket_of(up))
    rank, passed = recorder.rank(0), []
    while len(passed) < 20:
        serve(recorder, rank, f"r{len(passed)}")
        passed.append(time.time_ns())
    [*_, beat] = up.wait_until(lambda: [row for row in up.rows("agents") if row["sent_until_ns"] > passed[-1]])
    assert len(up.rows("requests")) == 20
    assert (beat["host_ns"], beat["proxy_open_ns"], len(beat["spool"])) == (beat["t_ns"], None, 8)
    recorder.close()
