"""Requests that still run, in files and under a filter."""

from laggard.files.recording.write import write_recording
from laggard.records.rows import AgentStatus, Records, Request
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.runtime.codec import Batch
from laggard.store import read
from laggard.store.write import write_batch
from tests.support.rows import MS, NOW, request


def test_running_requests_count_alike_in_a_collector_and_its_export_and_only_for_their_tenant(database, cli, tmp_path):
    rows = [request(f"r{n}", NOW + n * MS, tenant="calm")[0] for n in range(8)]
    running = [Request(f"open{n}", NOW, NOW + 500 * MS, "running", tenant="stuck") for n in range(92)]
    agents = [AgentStatus(NOW + 500 * MS, "node", running=92, stopping=True)]
    write_batch(database, Batch("test", 1, Records(requests=rows, running=running, agents=agents)))
    write_recording(tmp_path / "export", lambda table, span: read.page(database, table, span)[0], TimeRange())
    said = "92 of 100 requests did not finish (92 still running)"
    assert stored.report(database, TimeRange())["summary"].startswith(said)
    assert cli("report", tmp_path / "export", "--json").json()["summary"].startswith(said)
    checked = cli("check", tmp_path / "export", "--slo", "e2e p99 < 1s")
    assert checked.code == 1
    assert said in checked.out
    assert stored.report(database, TimeRange(), Selection(tenant="calm"))["running"] == 0
    assert cli("report", tmp_path / "export", "--only", "tenant=calm", "--json").json()["running"] == 0
